// The way to the figures: from the server, or from what the page holds.
async function ask(name, query = {}) {
  const wanted = Object.entries({ run: view.run, attempt: view.attempt, ...query }).filter(([, value]) => value != null && value !== "");
  return get(`api/v1/page/${name}?${new URLSearchParams(wanted)}`);
}

async function get(path, options) {
  const response = await fetch(new URL(path, location.origin + location.pathname), options);
  if (response.status === 429) return pause(3).then(() => get(path, options)); // the server is leaving the time to training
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

const source = () => (held ? HELD : SERVED);

const HELD = {
  summary: async () => heldAttempt().summary,
  steps: async () => heldAttempt().steps,
  parting: async () => heldAttempt().parting,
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
};

const SERVED = {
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

const drawings = new Map(); // each part's last, to draw it again in other colours or for paper

/** Wraps a function that fetches and then gives one that draws, so that a late answer never hides a newer one. */
function latestOnly(prepare) {
  let calls = 0;
  return async (...given) => {
    const call = ++calls, { run, attempt } = view, draw = await prepare(...given);
    if (call !== calls || run !== view.run || attempt !== view.attempt || !view.summary) return;
    drawings.set(prepare, draw);
    await draw?.();
  };
}

function complain(error) {
  if (error instanceof TypeError && /fetch|load failed/i.test(error.message)) return; // the verdict tells of that
  $("trouble").hidden = false;
  $("trouble").textContent = error.message;
}
