"""Finding video and subtitle files, and assigning their video ids."""

import functools
import os
import re
import statistics
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

import attrs

from selftrain.errors import InputError
from selftrain.io.text_files import format_examples
from selftrain.io.video_ids import VIDEO_SUFFIXES
from selftrain.utils.filesystem import PathLike
from selftrain.video.subtitles import SUBTITLE_SUFFIXES

# A tag follows the video's name: talk.en-US.srt, talk.English.forced.srt or talk.mp4.srt.
_TAG_PATTERN = re.compile(r"[a-z]+(?:[-_]\w+)*", re.IGNORECASE)
# Without a video to match, only these are tags, and any other word is part of the name.
_STANDARD_TAG_PATTERN = re.compile(
    r"(?:[a-z]{2}|eng|spa|fr[ae]|deu|ger|ita|por|rus|jpn|kor|zho|chi|[Ee]nglish)"
    r"(?:[-_][A-Za-z0-9]{2,4})*|forced|sdh|SDH|auto"
)


@attrs.define
class DiscoveredFiles:
    """The inputs of `extract`: files by video id, and an error message for each skipped path."""

    videos: dict[str, Path] = attrs.Factory(dict)
    subtitles: dict[str, Path] = attrs.Factory(dict)
    errors: dict[Path, str] = attrs.Factory(dict)


def discover_files(
    sources: PathLike | Iterable[PathLike],
    *,
    include_subtitles: bool = True,
    stored_ids: Collection[str] = (),
    stored_subtitles: Mapping[str, Path] | None = None,
    language: str | None = None,
    transcript_directory: Path | None = None,
) -> DiscoveredFiles:
    """Find videos and subtitles. An id is the path relative to its source, without the suffix.

    Args:
        sources: Files, or directories that are searched recursively.
        stored_ids: Ids of videos from earlier runs, to which subtitles may also belong.
        stored_subtitles: The subtitle files of earlier runs by id. Without `language`, their tags
            are preferred.
        language: The preferred language tag, where a video has several subtitle files.
        transcript_directory: Its subtitle files are used only for a video in `sources`.

    Raises:
        InputError: A source does not exist or contains no input file.
    """
    result = DiscoveredFiles()
    suffixes = (*VIDEO_SUFFIXES, *SUBTITLE_SUFFIXES * include_subtitles)
    video_paths: dict[str, list[Path]] = defaultdict(list)
    subtitle_names: dict[Path, str] = {}
    find_adjacent_subtitles = functools.cache(_find_subtitles_by_stem)
    for root in map(Path, [sources] if isinstance(sources, str | os.PathLike) else sources):
        if not root.exists():
            raise InputError(f"{root} does not exist. Pass a video file or a directory of videos.")
        files = list(_walk_directory(root, suffixes, result.errors)) if root.is_dir() else [root]
        if not files and root not in result.errors:
            raise InputError(
                f"{root} contains no video files. Expected one of the suffixes {' '.join(suffixes)}"
            )
        if include_subtitles and not root.is_dir() and not _is_subtitle_file(root):
            files += find_adjacent_subtitles(root.parent).get(root.stem, [])
        for path in files:
            relative_path = path.relative_to(root if root.is_dir() else root.parent)
            name = relative_path.with_suffix("").as_posix()
            if include_subtitles and _is_subtitle_file(path):
                subtitle_names[path] = name
            else:
                video_paths[name].append(path)
    subtitle_paths = _assign_subtitles(
        subtitle_names,
        {*video_paths, *stored_ids},
        language,
        _get_tags_by_id(stored_subtitles or {}),
    )
    if transcript_directory is not None and video_paths:
        for video_id, paths in list(subtitle_paths.items()):
            is_transcript = paths[0].resolve().is_relative_to(transcript_directory.resolve())
            if is_transcript and video_id not in video_paths:
                del subtitle_paths[video_id]
    result.videos = _select_unique_paths(video_paths, result.errors)
    result.subtitles = _select_unique_paths(subtitle_paths, result.errors)
    for video_id in video_paths.keys() - result.videos.keys():
        result.subtitles.pop(video_id, None)
    return result


def _is_subtitle_file(path: Path) -> bool:
    return path.suffix.lower() in SUBTITLE_SUFFIXES


def _walk_directory(
    directory: Path,
    suffixes: Collection[str],
    errors: dict[Path, str],
    ancestors: frozenset[Path] = frozenset(),
) -> Iterator[Path]:
    """Yield files with `suffixes` recursively, following symlinks and skipping hidden entries."""
    if directory.resolve() in ancestors:
        return
    if not os.access(directory, os.R_OK | os.X_OK):
        errors[directory] = f"The directory {directory} could not be read. Check its permissions."
        return
    for path in sorted(directory.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk_directory(path, suffixes, errors, ancestors | {directory.resolve()})
        elif path.suffix.lower() in suffixes:
            yield path


def _find_subtitles_by_stem(directory: Path) -> dict[str, list[Path]]:
    """Return the subtitle files directly in `directory`, by the stem of their video file."""
    paths = sorted(directory.glob("*"))
    video_stems = {path.stem for path in paths if path.suffix.lower() in VIDEO_SUFFIXES}
    paths_by_stem = defaultdict(list)
    for path in filter(_is_subtitle_file, paths):
        paths_by_stem[_parse_subtitle_name(path.stem, video_stems)[0]].append(path)
    return paths_by_stem


def _parse_subtitle_name(name: str, video_ids: Collection[str]) -> tuple[str, list[str]]:
    """Split a path without its suffix into an id, from `video_ids` if possible, and its tags."""
    for pattern in (_TAG_PATTERN, _STANDARD_TAG_PATTERN):
        video_id, tags = name, []
        while video_id not in video_ids:
            stem, _, tag = video_id.rpartition(".")
            if not stem or not (pattern.fullmatch(tag) or f".{tag.lower()}" in VIDEO_SUFFIXES):
                break
            video_id = stem
            if f".{tag.lower()}" not in VIDEO_SUFFIXES:
                tags.append(tag.lower())
        if video_id in video_ids:
            break
    return video_id, tags


def _get_tags_by_id(paths_by_id: Mapping[str, Path]) -> dict[str, tuple[str, ...]]:
    return {
        video_id: tuple(_parse_subtitle_name(path.stem, [PurePosixPath(video_id).name])[1])
        for video_id, path in paths_by_id.items()
    }


def _assign_subtitles(
    names_by_path: Mapping[Path, str],
    video_ids: Collection[str],
    language: str | None,
    stored_tags: Mapping[str, tuple[str, ...]],
) -> dict[str, list[Path]]:
    """Return each id's preferred subtitle file. Equally preferred ones are a conflict."""
    video_directories = {
        parent for video_id in video_ids for parent in PurePosixPath(video_id).parents
    }
    most_common_tags = statistics.mode(stored_tags.values()) if stored_tags else None
    candidates_by_id = defaultdict(list)
    for path, name in names_by_path.items():
        # A directory without videos, such as Subs/, may contain its parent directory's subtitles.
        parts = PurePosixPath(name).parts
        candidate_names = [name] + [
            "/".join(parts[:index] + parts[index + 1 :])
            for index in range(len(parts) - 1)
            if PurePosixPath(*parts[: index + 1]) not in video_directories
        ]
        parsed_names = [_parse_subtitle_name(name, video_ids) for name in candidate_names]
        index = next(
            (i for i, parsed_name in enumerate(parsed_names) if parsed_name[0] in video_ids), 0
        )
        video_id, tags = parsed_names[index]
        is_preferred = not language and tuple(tags) == stored_tags.get(video_id, most_common_tags)
        sort_key = (
            not is_preferred or "forced" in tags,
            *_get_tag_sort_key(tags, language),
            index > 0,
            path.suffix.lower(),
            tags,
        )
        candidates_by_id[video_id].append((sort_key, path, tags))
    paths_by_id, multilingual_names = {}, []
    for video_id, candidates in candidates_by_id.items():
        best_sort_key, best_path, best_tags = min(candidates)
        paths_by_id[video_id] = [
            path for sort_key, path, _ in candidates if sort_key == best_sort_key
        ]
        uses_default_language = language is None and video_id not in stored_tags
        if uses_default_language and any(tags != best_tags for _, _, tags in candidates):
            multilingual_names.append(best_path.name)
    if multilingual_names:
        warnings.warn(
            "A video has several subtitle files, of which one is used: "
            f"{format_examples(multilingual_names)}. Pass --language to prefer another.",
            stacklevel=4,
        )
    return paths_by_id


def _get_tag_sort_key(tags: list[str], language: str | None) -> tuple[bool, ...]:
    """Prefer complete to forced subtitles, then `language`, then no tag, then English."""
    languages = {name for tag in tags for name in (tag, re.split("[-_]", tag)[0])}
    return (
        "forced" in tags,
        (language or "").lower() not in languages,
        bool(tags),
        languages.isdisjoint({"en", "eng", "english"}),
    )


def _select_unique_paths(
    paths_by_id: Mapping[str, list[Path]], errors: dict[Path, str]
) -> dict[str, Path]:
    """Return the one file of each id, and add the files of an invalid id to `errors`."""
    unique_paths = {}
    for video_id, all_paths in paths_by_id.items():
        paths = list({os.path.realpath(path): path for path in all_paths}.values())
        for path in paths:
            if len(paths) > 1:
                conflicting_path = next(candidate for candidate in paths if candidate != path)
                errors[path] = (
                    f"{path} and {conflicting_path} share the video id {video_id!r}. Rename one."
                )
            elif any("\ud800" <= character <= "\udfff" for character in video_id):
                errors[path] = (
                    f"The file name {path} is not UTF-8, which a video id requires. Rename it."
                )
            else:
                unique_paths[video_id] = path
    return unique_paths
