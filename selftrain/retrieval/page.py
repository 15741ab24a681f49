"""An HTML page that plays search results from the local file system."""

import base64
import contextlib
import hashlib
import io
import os
from importlib import resources
from pathlib import Path
from urllib.parse import quote

import jinja2

from selftrain.errors import InputError
from selftrain.retrieval.clips import write_clip
from selftrain.retrieval.results import ResultsBySentence, SearchResult
from selftrain.utils.console import escape_control_characters
from selftrain.video.container import open_video
from selftrain.video.timestamps import format_timestamp

_BROWSER_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm")
_BROWSER_VIDEO_CODECS = ("h264", "vp8", "vp9", "av1")
_BROWSER_AUDIO_CODECS = ("aac", "mp3", "opus", "vorbis", "flac")
_PREVIEW_SHORT_SIDE = 360


def render_page(results: ResultsBySentence, directory: Path) -> str:
    """Return the page, with links that are relative to its `directory`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"timestamp": format_timestamp, "printable": escape_control_characters}
    script = resources.read_text(__package__, "templates/results.js", encoding="utf-8")
    return environment.get_template("results.html").render(
        results=results,
        create_player=lambda result: _create_player(result, directory),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _create_player(result: SearchResult, directory: Path) -> dict[str, object]:
    """Return the player's `urls` and its `start` and `end` in them, or else an `error`.

    A moment in a format that browsers cannot play is transcoded and embedded.
    """
    if result.path is None:
        return {"error": "The store records no video file."}
    try:
        if _is_browser_playable(result.path):
            # The relative URL survives moving the page with the videos; the absolute one, without.
            urls = [result.path.as_uri()]
            with contextlib.suppress(ValueError):  # on another Windows drive
                relative_path = Path(os.path.relpath(result.path, directory.resolve()))
                urls.insert(0, quote(os.fsencode(relative_path.as_posix())))
            return {"urls": urls, "start": result.start, "end": result.end}
        write_clip(clip := io.BytesIO(), result.path, result.start, result.end, _PREVIEW_SHORT_SIDE)
    except InputError as error:
        return {"error": str(error)}
    url = f"data:video/mp4;base64,{base64.b64encode(clip.getbuffer()).decode()}"
    return {"urls": [url], "start": 0, "end": round(result.end - result.start, 3)}


def _is_browser_playable(path: Path) -> bool:
    with open_video(path) as (container, stream):
        audio_codec_contexts = [audio.codec_context for audio in container.streams.audio[:1]]
        return (
            path.suffix.lower() in _BROWSER_SUFFIXES
            and stream.codec_context.codec.canonical_name in _BROWSER_VIDEO_CODECS
            and stream.codec_context.pix_fmt in ("yuv420p", "yuvj420p")
            and all(
                audio and audio.codec.canonical_name in _BROWSER_AUDIO_CODECS
                for audio in audio_codec_contexts
            )
        )
