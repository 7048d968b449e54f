// The browser of rows: its pages, and the address that brings them back.
const PAGE_SIZE = 20;
const ADDRESS = "#rows?";
let matching = [];
let page = 1;

function show(wanted) {
  const pages = Math.max(1, Math.ceil(matching.length / PAGE_SIZE));
  page = Math.min(Math.max(1, wanted), pages);
  const [first, state] = [(page - 1) * PAGE_SIZE, readForm()];
  const shown = matching.slice(first, first + PAGE_SIZE);
  const chosen = [state.get("run"), state.get("since")].map((name) => runs.indexOf(name)).filter((run) => run >= 0);
  byId("rows").replaceChildren(...shown.map((row) => drawRow(row, chosen)));
  const range = `${count(first + 1)} to ${count(first + shown.length)} of ${count(matching.length)}`;
  byId("count").textContent = shown.length ? range : "No row matches";
  // A disabled button would drop the keyboard's focus.
  byId("previous").setAttribute("aria-disabled", page === 1);
  byId("next").setAttribute("aria-disabled", page === pages);
}

function filter(wantedPage) {
  fields.since.closest("label").hidden = !(fields.outcome.value in CHANGES);
  fields.card.closest("label").hidden = !fields.card.value && document.activeElement !== fields.card;
  matching = rowsThatPass(readForm());
  show(wantedPage);
}

function remember() {
  const state = readForm();
  if (page > 1) state.set("page", page);
  history.replaceState(null, "", ADDRESS + state);
  byId("unknown").textContent = "";
}

function goTo(section) {
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}

function followAddress() {
  const isAboutRows = location.hash.startsWith(ADDRESS);
  const state = new URLSearchParams(isAboutRows ? location.hash.slice(ADDRESS.length) : "");
  const unknown = writeForm(state);
  byId("unknown").textContent = unknown.length ? `This report has no ${unknown.join(" or ")}, so that filter is off.` : "";
  filter(parseInt(state.get("page"), 10) || 1);
  if (isAboutRows) goTo(byId("browser"));
}

function turn(by) {
  show(page + by);
  remember();
  if (byId("rows").getBoundingClientRect().top < 0) byId("rows").scrollIntoView();
}

rows.sort((one, other) => hasFrames(other) - hasFrames(one));
fillForm();
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => {
  filter(1);
  remember();
});
byId("previous").addEventListener("click", () => turn(-1));
byId("next").addEventListener("click", () => turn(1));
addEventListener("hashchange", followAddress);
addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  const large = [...document.querySelectorAll(".frames[aria-expanded=true]")];
  const current = large.find((button) => button === document.activeElement) ?? large.at(-1);
  if (current) enlarge(current, false);
});
addEventListener("click", (event) => {
  const address = event.target.closest("a")?.getAttribute("href");
  if (event.target.closest("nav a")) {
    event.preventDefault(); // the address keeps the filters
    goTo(byId(address.slice(1)));
  } else if (address === location.hash) followAddress(); // no hashchange will come
});
followAddress();
