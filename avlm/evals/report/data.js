// The page's data, which rows.py packs. The scripts are joined into one module, and this comes first.
const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");

async function unpack(packed) {
  const binary = atob(packed);
  const bytes = new Uint8Array(binary.length);
  for (let place = 0; place < binary.length; place++) bytes[place] = binary.charCodeAt(place);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const data = await unpack(byId("data").textContent);
const { runs, sets, causes, strips, given } = data;
const answers = data.answers.map(([outcome, reading, trueLetter, text, remark, causes], number) => (
  { outcome, reading, trueLetter, text, remark, causes, ...data.extras[number] }
));
const rows = data.rows.map(([label, className, kind, clip, question, truth, disagree], number) => {
  const group = className || "(empty)";
  const heading = `${group} · ${label}`;
  const players = (data.playersOfRows[number] ?? []).map((player) => data.players[player]);
  return { number, heading, group, kind, clip, question, truth, disagree, players, strips: data.stripsOfRows[number] ?? [] };
});

// Undefined if the run doesn't have the row.
const answerOf = (row, run) => (given[run][row.number] ? answers[given[run][row.number] - 1] : undefined);
const setsOf = (row) => sets.filter((set) => set.runs.some((run) => given[run][row.number]));
const hasFrames = (row) => row.strips.some(([number]) => strips[number].frames);
