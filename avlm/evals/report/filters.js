// The filters: the form's fields, which the address repeats by name, and the rows that pass them.
const form = byId("filters");
const fields = form.elements;
const EVERY_RUN = "/every";
const NO_LETTER = "none";
const CONFIDENTLY_WRONG = "confidently wrong";
const CHANGES = {
  mended: (now, before) => now && !before,
  broken: (now, before) => !now && before,
  "mended or broken": (now, before) => now !== before,
};

function fillForm() {
  const add = (field, names) => names.forEach((name) => field.add(new Option(name, name)));
  const distinct = (values) => [...new Set(values)].sort();
  const letters = distinct(answers.filter((answer) => answer.trueLetter).flatMap((answer) => [answer.trueLetter, answer.reading || NO_LETTER]));
  add(fields.set, sets.map((set) => set.name));
  add(fields.kind, distinct(rows.map((row) => row.kind).filter(Boolean)));
  add(fields.group, distinct(rows.map((row) => row.group)));
  add(fields.run, runs);
  add(fields.since, runs);
  add(fields.cause, causes);
  add(fields.truth, letters.filter((letter) => letter !== NO_LETTER));
  add(fields.chose, letters);
  for (const field of [fields.set, fields.kind]) field.closest("label").hidden = field.length < 3;
  for (const field of [fields.cause, fields.truth, fields.chose]) field.closest("label").hidden = field.length < 2;
}

function readForm() {
  const state = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  if (!(state.get("outcome") in CHANGES)) state.delete("since");
  return state;
}

// Returns what the form has no choice for, as in an address from an earlier report.
function writeForm(state) {
  const unknown = [];
  form.reset();
  for (const [name, value] of state) {
    const field = fields.namedItem(name);
    if (field?.options && ![...field.options].some((option) => option.value === value)) unknown.push(value);
    else if (field?.type === "checkbox") field.checked = true;
    else if (field) field.value = value;
  }
  return unknown;
}

// The test of one run's answer to a row, or null if no filter is about answers.
function answerTest({ outcome, since, cause, truth, chose }) {
  const isGraded = (answer) => answer && answer.outcome !== "not graded";
  const isRight = (answer) => answer.outcome === "right";
  const [earlier, causeNumber] = [runs.indexOf(since), causes.indexOf(cause)];
  const hasChanged = (answer, row) => {
    const before = answerOf(row, earlier);
    return isGraded(answer) && isGraded(before) && CHANGES[outcome](isRight(answer), isRight(before));
  };
  const hasOutcome = (answer) => {
    if (outcome === CONFIDENTLY_WRONG) return answer.wrongAt > 0;
    return outcome === "not right" ? isGraded(answer) && !isRight(answer) : answer.outcome === outcome;
  };
  const tests = [
    outcome && (outcome in CHANGES ? hasChanged : hasOutcome),
    cause && ((answer) => answer.causes.includes(causeNumber)),
    truth && ((answer) => answer.trueLetter === truth),
    chose && ((answer) => answer.trueLetter && (answer.reading || NO_LETTER) === chose),
  ].filter(Boolean);
  return tests.length ? (answer, row) => tests.every((test) => test(answer, row)) : null;
}

function mentions(row, words, among) {
  const has = (item, texts) => (item.lowered ??= texts().join("\n").toLowerCase()).includes(words);
  const answerHas = (answer) => answer && has(answer, () => [answer.text, answer.remark, ...answer.causes.map((cause) => causes[cause])]);
  return has(row, () => [row.heading, row.clip, row.question, row.truth]) || among.some((run) => answerHas(answerOf(row, run)));
}

function rowsThatPass(state) {
  const wanted = Object.fromEntries(state);
  const inSet = sets.find((set) => set.name === wanted.set)?.runs ?? [...runs.keys()];
  const among = runs.includes(wanted.run) ? inSet.filter((run) => runs[run] === wanted.run) : inSet;
  const [test, words] = [answerTest(wanted), wanted.search?.trim().toLowerCase()];
  const answersPass = (row) => {
    const own = among.map((run) => answerOf(row, run)).filter(Boolean);
    return own.length && (!test || own[wanted.run === EVERY_RUN ? "every" : "some"]((answer) => test(answer, row)));
  };
  const passing = rows.filter(
    (row) =>
      (!wanted.card || row.number + 1 === Number(wanted.card)) &&
      (!wanted.group || row.group === wanted.group) &&
      (!wanted.kind || row.kind === wanted.kind) &&
      (!wanted.disagree || row.disagree) &&
      answersPass(row) &&
      (!words || mentions(row, words, inSet)),
  );
  if (wanted.outcome !== CONFIDENTLY_WRONG) return passing;
  const worst = (row) => Math.max(...among.map((run) => answerOf(row, run)?.wrongAt ?? 0));
  return passing.sort((one, other) => worst(other) - worst(one));
}
