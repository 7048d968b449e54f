// A row's clip or stretch, with its sound. The file is asked for only when the reader presses the button.
const OVERSHOOT = 0.1; // seconds that playback may run on before it is paused

// A `#t=start,end` in the link would stop only the first playing, and up to a quarter of a second late.
function keepWithin(media, start, end) {
  const watch = () => {
    if (media.currentTime >= end) media.pause();
    if (!media.paused) requestAnimationFrame(watch);
  };
  media.addEventListener("loadedmetadata", () => (media.currentTime = start));
  media.addEventListener("play", () => {
    if (media.currentTime >= end) media.currentTime = start;
    watch();
  });
  // This also comes after a seek, and in a hidden tab, which draws no frames.
  media.addEventListener("timeupdate", () => {
    if (media.currentTime >= end) media.pause();
    if (media.currentTime > end + OVERSHOOT) media.currentTime = end;
    else if (media.currentTime < start - OVERSHOOT) media.currentTime = start;
  });
}

function play({ links, name, isSound, start, end }, figure) {
  const media = Object.assign(element(isSound ? "audio" : "video", ""), { controls: true, playsInline: true });
  const note = element("figcaption", "", name);
  const untried = [...links];
  const giveUp = (cause) => {
    media.removeAttribute("src");
    media.load(); // which ends its download
    media.remove();
    note.textContent = `${name} can't be played: ${cause}.`;
  };
  const tryNext = () => {
    if (!untried.length) return giveUp("the page has moved away from the file, or this browser lacks its format");
    media.src = untried.shift();
    media.play().catch(() => {}); // a failure also comes as an event
  };
  keepWithin(media, start, end ?? Infinity);
  media.addEventListener("error", tryNext);
  media.addEventListener("loadedmetadata", () => {
    if (start >= media.duration) giveUp("the file ends before the stretch begins");
    else if (start && !(media.seekable.length && media.seekable.end(0))) giveUp("the file or its server allows no seeking");
    else if (!isSound && !media.videoWidth) note.textContent = `${name}: this browser can play only its sound.`;
  });
  media.addEventListener("play", () => document.querySelectorAll("audio, video").forEach((other) => other !== media && other.pause()));
  note.setAttribute("role", "status");
  figure.replaceChildren(media, note);
  media.focus();
  tryNext();
}

function drawPlayer(player) {
  const button = element("button", "", `Play ${player.name}`);
  const figure = element("figure", "player", button);
  button.addEventListener("click", () => play(player, figure));
  return figure;
}
