// The table of runs.
let listed = []; // with trouble first
let listedAt = 0;

const badge = (level, text = level) => element("span", { className: `badge ${TONES.get(level) ?? level}` }, text);
const labelsOf = (one) => Object.entries(one.labels).map((pair) => pair.join("=")).join(" ");
const incidentOf = ({ incident: one }) => (one ? `${titled(one.kind)} at step ${whole(one.step)}${one.layer ? `, in ${named(one.layer)}` : ""}` : "");
const scoreOf = (one) => (one.loss_is_finite === false ? "loss not finite" : one.objective_value != null ? `${one.objective} ${figure(one.objective_value)}` : one.loss != null ? `loss ${figure(one.loss)}` : "");

function ago(seconds) {
  const age = Math.max(0, Date.now() / 1000 - seconds);
  const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([size]) => age >= size) ?? [];
  return size ? `${counted(Math.floor(age / size), unit)} ago` : "just now";
}

// For each column: what it sorts by, and its cell.
const COLUMNS = new Map([
  ["Run", [(one) => one.shown_as, (one) => linkTo(one.name, one.shown_as)]],
  ["Verdict", [(one) => -LEVELS.indexOf(one.verdict), (one) => Object.assign(badge(one.verdict), { title: one.headline })]],
  ["State", [(one) => one.state, (one) => one.state + (one.attempts > 1 ? `, attempt ${one.attempts}` : "")]],
  ["Step", [(one) => one.step, (one) => whole(one.step)]],
  ["Loss or objective", [(one) => one.objective_value ?? one.loss, scoreOf]],
  ["Gravest incident", [(one) => incidentOf(one) || null, incidentOf]],
  ["Labels", [(one) => labelsOf(one) || null, labelsOf]],
  ["Last seen", [(one) => one.last_seen && -one.last_seen, (one) => (one.last_seen ? ago(one.last_seen) : "")]],
]);

async function listRuns() {
  listed = await inContact(get("api/v1/page/runs"));
  listedAt = Date.now();
}

function showRuns() {
  const stale = isSilent();
  $("verdict").hidden = listed.length > 0 && !stale;
  $("runs-section").hidden = !listed.length || stale;
  if (stale) return paintVerdict("critical", silence()[0], [["", silence()[1]]]);
  if (!listed.length) return paintVerdict("info", "There are no runs here yet");
  const content = `${listedAt} ${view.search} ${view.sort}`, box = $("runs");
  if (box.content === content) return;
  box.content = content;
  const words = view.search.toLowerCase().split(/\s+/), sorted = view.sort.replace(/^-/, ""), sign = view.sort.startsWith("-") ? -1 : 1;
  const rows = listed.filter((one) => {
    const text = [one.run, one.shown_as, one.verdict, one.state, incidentOf(one), one.incident?.kind, labelsOf(one)].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  const [key] = COLUMNS.get(sorted) ?? [], order = new Intl.Collator(undefined, { numeric: true }).compare;
  if (key) rows.sort((a, b) => ((x, y) => (x == null) - (y == null) || sign * (typeof x === "string" ? order(x, y) : x - y))(key(a), key(b)));
  const heads = [...COLUMNS.keys()].map((name) => element("button", { onclick: () => go({ sort: view.sort === name ? `-${name}` : name }) }, name));
  const made = table(heads, rows.map((one) => [...COLUMNS.values()].map(([, cell]) => cell(one))));
  heads.forEach((head) => head.textContent === sorted && (head.parentElement.ariaSort = sign > 0 ? "ascending" : "descending"));
  $("runs-note").textContent = rows.length < listed.length ? `${whole(rows.length)} of ${counted(listed.length, "run")}` : counted(listed.length, "run");
  if (box.firstChild?.isEqualNode(made)) return;
  const focused = box.contains(document.activeElement) && document.activeElement.textContent;
  box.replaceChildren(made);
  [...box.querySelectorAll("a, button")].find((one) => one.textContent === focused)?.focus({ preventScroll: true });
}
