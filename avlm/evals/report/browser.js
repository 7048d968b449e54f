// The browser of rows. Texts come from data and models, so they enter the page only as text nodes.
const PAGE_SIZE = 20;
const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");

async function unpack(packed) {
  const binary = atob(packed);
  const bytes = new Uint8Array(binary.length);
  for (let place = 0; place < binary.length; place++) bytes[place] = binary.charCodeAt(place);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

const { runs, rows, strips } = await unpack(byId("data").textContent);
const filters = byId("filters").elements;
const classes = [...new Set(rows.map((row) => row.class))].sort();
const hasFrames = (row) => row.strips.some(([number]) => strips[number].frames);
let matching = [];
let first = 0;

function caption({ frames, seen }, seenBy) {
  if (!seen) return `${frames.length} evenly spaced frames. The run didn't record which ones the model saw.`;
  const who = runs.length > 1 ? seenBy.map((run) => runs[run]).join(" and ") : "the model";
  return `${frames.length < seen ? `${frames.length} of the` : "The"} ${seen} frame${seen > 1 ? "s" : ""} that ${who} saw`;
}

function drawStrip([number, seenBy]) {
  const strip = strips[number];
  if (!strip.frames) return element("small", "", `No frames: ${strip.error}`);
  const frames = strip.frames.map(([index, src]) => {
    const picture = Object.assign(new Image(), { src, alt: `frame ${index}` });
    return element("div", "frame", picture, element("span", "", String(index)));
  });
  const figure = element("figure", "", element("div", "frames", ...frames), element("figcaption", "", caption(strip, seenBy)));
  figure.addEventListener("click", () => figure.classList.toggle("large"));
  return figure;
}

function drawAnswer(answer, run) {
  const name = element("dt", "", element("span", `run run${run % 6}`, runs[run]));
  if (!answer) return [name, element("dd", "", element("small", "", "This run doesn't have the row."))];
  const [outcome, reading, text, remark] = answer;
  const badge = element("span", `badge ${outcome.replace(" ", "-")}`, reading ? `${outcome}: ${reading}` : outcome);
  return [name, element("dd", "answer", badge, element("div", "", element("p", "", text), remark && element("small", "", remark)))];
}

function drawRow(row) {
  const pictures = row.strips.length ? row.strips.map(drawStrip) : [element("small", "", "No frames for this row.")];
  const truth = [element("dt", "", "Truth"), element("dd", "truth", row.truth)];
  const texts = element(
    "div", "texts",
    element("small", "label", `${row.class} · ${row.label}`),
    element("p", "question", row.question),
    element("dl", "", ...truth, ...row.answers.flatMap(drawAnswer)),
  );
  return element("article", "card", element("div", "pictures", ...pictures, element("small", "", row.clip)), texts);
}

function hasOutcome(row, wanted, run) {
  const fits = (answer) => {
    if (!answer) return false;
    return wanted === "not right" ? !["right", "not graded"].includes(answer[0]) : answer[0] === wanted;
  };
  if (run === "some") return row.answers.some(fits);
  return run === "every" ? row.answers.every(fits) : fits(row.answers[run]);
}

function mentions(row, words) {
  const answers = row.answers.flatMap((answer) => answer?.slice(2));
  row.text ??= [row.label, row.clip, row.question, row.truth, ...answers].join("\n").toLowerCase();
  return row.text.includes(words);
}

function filter() {
  const [group, outcome, run] = [filters.group.value, filters.outcome.value, filters.run.value];
  const [disagree, words] = [filters.disagree.checked, filters.search.value.trim().toLowerCase()];
  filters.run.disabled = !outcome;
  matching = rows.filter(
    (row) =>
      (!group || row.class === classes[group]) &&
      (!outcome || hasOutcome(row, outcome, run)) &&
      (!disagree || row.disagree) &&
      (!words || mentions(row, words)),
  );
  show(0);
}

function show(start) {
  first = start;
  const shown = matching.slice(first, first + PAGE_SIZE);
  byId("rows").replaceChildren(...shown.map(drawRow));
  const range = `${count(first + 1)} to ${count(first + shown.length)} of ${count(matching.length)}`;
  byId("count").textContent = shown.length ? range : "No row matches";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE_SIZE >= matching.length;
  if (byId("browser").getBoundingClientRect().top < 0) byId("browser").scrollIntoView();
}

rows.sort((one, other) => hasFrames(other) - hasFrames(one));
classes.forEach((name, number) => filters.group.add(new Option(name, number)));
runs.forEach((name, number) => filters.run.add(new Option(name, number)));
byId("filters").addEventListener("input", filter);
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("previous").addEventListener("click", () => show(first - PAGE_SIZE));
byId("next").addEventListener("click", () => show(first + PAGE_SIZE));
filter();
