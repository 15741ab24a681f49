for (const button of document.querySelectorAll("button")) {
  const video = button.closest("article").querySelector("video");
  const start = Number(video.dataset.start);
  const end = Number(video.dataset.end);
  // A browser applies the URL's end time only to the first playback.
  const pauseAtEnd = () => {
    if (video.currentTime < end) return;
    video.pause();
    video.removeEventListener("timeupdate", pauseAtEnd);
  };
  button.addEventListener("click", () => {
    video.currentTime = start;
    video.addEventListener("timeupdate", pauseAtEnd);
    video.play();
  });
}
