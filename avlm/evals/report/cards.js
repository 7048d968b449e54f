// A row's card. Texts come from data and models, so they enter the page only as text nodes.
const ANSWERS_SHOWN = 6;
const NAMES_SHOWN = 4;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

// A row's runs, each with its name as short as the row's sets allow.
function namesFor(row) {
  const own = setsOf(row);
  return new Map(own.flatMap((set) => set.runs.map((run, place) => [run, own.length > 1 ? runs[run] : set.labels[place]])));
}

function caption({ frames, seen, isImage }, seenBy, names) {
  if (!seen) return `${frames.length} evenly spaced frames. The run didn't record which ones the model saw.`;
  const some = seenBy.slice(0, NAMES_SHOWN).map((run) => names.get(run));
  if (seenBy.length > NAMES_SHOWN) some.push(`${seenBy.length - NAMES_SHOWN} more`);
  const who = runs.length === 1 ? "the model" : seenBy.length === names.size && names.size > 2 ? "every run" : some.join(some.length > 2 ? "; " : " and ");
  if (isImage) return `The image that ${who} saw`;
  return `${frames.length < seen ? `${frames.length} of the` : "The"} ${seen} frame${seen > 1 ? "s" : ""} that ${who} saw`;
}

function enlarge(button, isLarge) {
  button.setAttribute("aria-expanded", isLarge);
  button.closest("article").scrollIntoView({ block: "nearest" });
  button.scrollIntoView({ block: "nearest" });
}

function drawStrip([number, seenBy], names, isNamed) {
  const strip = strips[number];
  if (!strip.frames) return element("small", "", `No frames: ${strip.error}`);
  const frames = strip.frames.map(([index, src]) => {
    const picture = Object.assign(new Image(), { src, alt: `frame ${index}` });
    return element("span", "frame", picture, element("span", "", String(index)));
  });
  const button = element("button", "frames", ...frames);
  button.setAttribute("aria-label", "Enlarge the frames");
  button.setAttribute("aria-expanded", false);
  button.addEventListener("click", () => enlarge(button, button.getAttribute("aria-expanded") !== "true"));
  return element("figure", "", button, element("figcaption", "", isNamed && `${strip.name}: `, caption(strip, seenBy, names)));
}

function drawOptions({ options, likeliest, mass }) {
  const bars = Object.entries(options).map(([letter, probability]) => {
    const bar = element(letter === likeliest ? "b" : "span", "", `${letter} ${probability.toFixed(3)}`);
    bar.style.setProperty("--share", probability);
    return bar;
  });
  return element("div", "options", ...bars, element("small", "", `choice_mass ${mass.toFixed(3)}`));
}

function drawSamples({ samples, vote }) {
  const total = samples.reduce((sum, [, , times]) => sum + times, 0);
  const lines = samples.map(([letter, text, times]) => (
    element("p", "", element("small", "", `${times} × ${letter && `read as ${letter}: `}`), text || element("small", "", "no text"))
  ));
  return element("details", "samples", element("summary", "", `${total} samples`, vote && `, which vote for ${vote}`), ...lines);
}

function drawAnswer([answer, givenBy], names, chosen) {
  const tags = givenBy.map((run) => element(chosen.includes(run) ? "b" : "span", "", names.get(run)));
  const rest = tags.splice(NAMES_SHOWN + 1 < tags.length ? NAMES_SHOWN : tags.length);
  const more = rest.length && element("details", "", element("summary", "", `${rest.length} more`), ...rest);
  const who = element("dt", "", ...tags, more);
  if (!answer) return [who, element("dd", "", element("small", "", "The row is not in the predictions."))];
  const { outcome, reading, text, remark } = answer;
  const badge = element("span", `badge ${outcome.replace(" ", "-")}`, reading ? `${outcome}: ${reading}` : outcome);
  const notes = [remark && element("small", "", remark), answer.options && drawOptions(answer), answer.samples && drawSamples(answer)];
  return [who, element("dd", "answer", badge, element("div", "", element("p", "", text), ...notes))];
}

// Runs that gave the same answer share a line. Those that are `chosen` in the filters come first.
function drawRow(row, chosen) {
  const names = namesFor(row);
  const alike = new Map();
  for (const run of new Set([...chosen.filter((run) => names.has(run)), ...names.keys()])) {
    const answer = answerOf(row, run);
    alike.set(answer, [...(alike.get(answer) ?? []), run]);
  }
  const lines = [...alike].map((entry) => drawAnswer(entry, names, chosen));
  const rest = lines.splice(ANSWERS_SHOWN + 1 < lines.length ? ANSWERS_SHOWN : lines.length);
  const texts = element(
    "div", "texts",
    element("small", "label", row.heading),
    element("p", "question", row.question),
    element("dl", "", element("dt", "", "Truth"), element("dd", "truth", row.truth), ...lines.flat()),
    rest.length && element("details", "", element("summary", "", `${rest.length} other answers`), element("dl", "", ...rest.flat())),
  );
  const areNamed = new Set(row.strips.map(([number]) => strips[number].name)).size > 1;
  const pictures = [...row.players.map(drawPlayer), ...row.strips.map((strip) => drawStrip(strip, names, areNamed))];
  if (!row.strips.length && !row.players.some((player) => player.isSound)) pictures.push(element("small", "", "No frames for this row."));
  return element("article", "card", element("div", "pictures", ...pictures, element("small", "", row.clip)), texts);
}
