// Elements, numbers, and the way to the figures. Text from a run only ever becomes a text node.
const given = JSON.parse(document.getElementById("given").textContent);
const held = given.held; // a report holds its figures; a served page asks for them
const view = { summary: null }; // and all that the address says
const named = (layer) => (/^\d/.test(layer) ? `layer ${layer}` : layer); // a bare number would not read as one

const $ = (id) => document.getElementById(id);

const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null && child !== false));
  return made;
}

function table(heads, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, row("th", heads), ...rows.map((cells) => row("td", cells)));
}

function offer(select, options, chosen) {
  const values = JSON.stringify(options);
  if (select.dataset.values !== values) { // replacing them would close an open list
    select.dataset.values = values;
    select.replaceChildren(...options.map(([value, text]) => element("option", { value }, text)));
  }
  select.value = chosen;
}

const whole = (value) => (value == null ? "–" : Math.round(value).toLocaleString("en-US"));
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function figure(value) {
  if (value == null || Number.isNaN(value)) return "–";
  if (!Number.isFinite(value)) return "not finite";
  const size = Math.abs(value);
  return size && (size < 1e-3 || size >= 1e5) ? value.toExponential(2) : String(+value.toPrecision(4));
}

const TITLES = new Map([["grad_norm", "Gradient norm"], ["nonfinite", "NaN or infinity"]]);

function titled(name) {
  if (name.startsWith("metric.")) return name.slice("metric.".length);
  const words = name.replaceAll("_", " ").replace(/\brms\b/, "RMS");
  return TITLES.get(name) ?? words[0].toUpperCase() + words.slice(1);
}

function decoded(text, Numbers = Float64Array) {
  const characters = atob(text), bytes = new Uint8Array(characters.length);
  for (let place = 0; place < bytes.length; place++) bytes[place] = characters.charCodeAt(place);
  return new Numbers(bytes.buffer);
}

/** A map from each curve's name to its pieces. */
function curvesOf(answer) {
  const piece = ({ x, y, ...more }) => ({ x: decoded(x), y: decoded(y), ...more });
  return new Map(answer.curves.map(([name, pieces]) => [name, pieces.map(piece)]));
}

function matrixOf({ layers, x, z }) {
  const steps = decoded(x), values = decoded(z, Float32Array);
  return { layers, steps, rows: layers.map((_, row) => values.subarray(row * steps.length, (row + 1) * steps.length)) };
}

/** Whether the chosen mark covers a step. */
function markFilter() {
  const spans = view.summary.marks.find(([label]) => label === view.mark)?.[1];
  return spans ? (step) => spans.some(([first, last]) => first <= step && step <= last) : () => true;
}

async function ask(name, query = {}) {
  const wanted = Object.entries({ run: view.run, attempt: view.attempt, ...query }).filter(([, value]) => value != null && value !== "");
  return get(`api/v1/page/${name}?${new URLSearchParams(wanted)}`);
}

async function get(path, options) {
  const response = await fetch(new URL(path, location.origin + location.pathname), options);
  if (!response.ok) throw Object.assign(new Error(await response.text()), { refused: true });
  return response.json();
}

function zoomed() {
  if (!view.range) return {};
  const margin = (view.range[1] - view.range[0]) / 20 + 1;
  return { first: view.range[0] - margin, last: view.range[1] + margin };
}

const isWithin = (layer, block) => layer === block || block === "(root)" || layer.startsWith(`${block}.`);

/** One row for several layers' rows of a figure. What was not measured is left out. */
function joinRows(rows, series) {
  const join = { norm: Math.hypot, max: Math.max, min: Math.min }[new Map(given.joins).get(series) ?? "max"];
  return rows.reduce((all, row) => all.map((value, at) => (Number.isNaN(value) ? row[at] : Number.isNaN(row[at]) ? value : join(value, row[at]))));
}

const heldAttempt = () => held.attempts.find((one) => one.summary.attempt.number === +view.attempt) ?? held;

const source = held ? {
  summary: async () => heldAttempt().summary,
  steps: async () => heldAttempt().steps,
  parting: async () => held.other.parting,
  otherSteps: async () => held.other.steps,
  layers: async (name) => new Map(held.layers).get(name),
  movers: async () => heldAttempt().movers,
  ranks: async () => held.ranks,
  incident: async (incident) =>
    heldAttempt().recordings.find((one) => one.incident.number === incident.number && one.incident.rank === incident.rank),
  async layer(name) {
    const counts = (layer, series) => (new Map(given.joins).has(series) ? isWithin(layer, name) : layer === name);
    const found = held.layers.filter(([series, { layers }]) => layers.some((layer) => counts(layer, series))).map(([series, matrix]) => {
      const { layers, steps, rows } = matrixOf(matrix), row = joinRows(rows.filter((_, at) => counts(layers[at], series)), series);
      const known = (_, place) => !Number.isNaN(row[place]);
      return [series, [{ x: steps.filter(known), y: row.filter(known) }]];
    });
    return new Map(found.filter(([, [piece]]) => piece.x.length));
  },
} : {
  summary: () => ask("summary"),
  steps: () => ask("steps", { ...zoomed(), mark: view.mark }),
  otherSteps: () => ask("steps", { ...zoomed(), run: view.other, attempt: null }),
  parting: () => ask("parting", { other: view.other }),
  layers: (name) => ask("layers", { ...zoomed(), figure: name }),
  movers: () => ask("movers"),
  ranks: () => ask("ranks"),
  incident: ({ number, rank }) => ask("incident", { number, rank }),
  layer: async (name) => curvesOf(await ask("layer", { name })),
};

/** Wraps a function that fetches and then gives one that draws, so that a late answer never hides a newer one. */
function latestOnly(prepare) {
  let calls = 0;
  return async (...given) => {
    const call = ++calls, { run, attempt } = view, draw = await prepare(...given);
    if (call === calls && run === view.run && attempt === view.attempt && view.summary) await draw?.();
  };
}

function complain(error) {
  if (error instanceof TypeError && /fetch|load failed/i.test(error.message)) return; // the verdict tells of that
  $("trouble").hidden = false;
  $("trouble").textContent = error.message;
}
