// Line charts and heat maps.
let loading;

/** Plotly blocks the page for a second or more as it starts, so what is there by now is painted first. */
function library() {
  return (loading ??= new Promise((resolve, reject) => setTimeout(() => {
    const onerror = () => {
      loading = null;
      reject(new Error("Plotly did not load, so there are no charts."));
    };
    document.head.append(element("script", held ? { text: $("library").text } : { src: "plotly.js", onload: resolve, onerror }));
    if (held) resolve();
  }, 60)));
}

const CONFIG = { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false };

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const narrow = () => innerWidth < 760;
const byTouch = () => narrow() || matchMedia("(pointer: coarse)").matches; // there a swipe must scroll
const LETTER = 6.6; // pixels
const leftMargin = (labels = []) => Math.min((narrow() ? 0.52 : 0.3) * innerWidth, Math.max(56, 12 + LETTER * Math.max(0, ...labels.map((one) => named(one).length))));
// Plotly reads some HTML in labels.
const inert = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function axis(more) {
  return { gridcolor: colour("rule"), linecolor: colour("rule"), zeroline: false, exponentformat: "e", minexponent: 5, separatethousands: true, ...more };
}

function layoutOf(height, more) {
  return {
    height, showlegend: false, paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: colour("faint"), family: "system-ui, sans-serif", size: 11 },
    hoverlabel: { bgcolor: colour("card"), font: { color: colour("text") } }, hovermode: "x", dragmode: byTouch() ? false : "zoom",
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    margin: { l: 56, r: 12, t: 8, b: 26 }, ...more,
  };
}

function stepAxis(range) {
  return axis({ exponentformat: "none", hoverformat: ",d", ...(range ? { range: [...range] } : {}) });
}

/** A piece as a line, with a gap where it is not finite or the mark leaves it out. */
function line({ x, y, redone, sparse }, tone, more = {}, keep = () => true) {
  const values = Array.from(y, (value, place) => (Number.isFinite(value) && keep(x[place]) ? value : null));
  const lone = (value, place) => value != null && values[place - 1] == null && values[place + 1] == null;
  return {
    type: "scatter", mode: sparse && x.length < 400 ? "markers" : x.length < 30 || values.some(lone) ? "lines+markers" : "lines", x, y: values,
    line: { color: redone ? colour("redone") : tone, width: 1.3 }, marker: { size: 3, color: redone ? colour("redone") : tone },
    hovertemplate: `%{y:.4~g}${redone ? " (done again later)" : ""}<extra>${more.name ? "%{fullData.name}" : ""}</extra>`, ...more,
  };
}

/** This run's lines. While runs are compared, the other's come first, dotted, and each has its run's name. */
function linesOf(pieces = [], others = [], more = {}, keep = undefined, legend = true) {
  const name = (run, first) => (view.other ? { name: inert(run), legendgroup: run, showlegend: legend && first } : {});
  const dotted = { line: { color: colour("other"), width: 1.5, dash: "dot" }, marker: { size: 4, color: colour("other"), symbol: "diamond-open" } };
  return [
    ...others.filter((piece) => !piece.redone).map((piece, at) => line(piece, colour("other"), { ...more, ...dotted, ...name(otherName(), !at) })),
    ...pieces.map((piece, at) => line(piece, colour("line"), { ...more, ...name(view.summary.run, !at) }, keep)),
  ];
}

/** Samples as dots, since nothing is known of the steps between them. */
const dots = (piece, tone, keep) => line(piece, tone, { mode: "markers", marker: { size: 4, color: tone } }, keep);

function boundsOf(traces) {
  let low = Infinity, high = -Infinity;
  for (const trace of traces) {
    for (const value of trace.y) if (value != null) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return [low, high];
}

/** Logarithmic if the values are positive and span more than a factor of twenty. */
function scaleFor(traces) {
  const [low, high] = boundsOf(traces);
  if (low === high) return { type: "linear", range: low < 0 ? [2 * low, 0] : [0, 2 * low || 1] };
  if (!(low > 0 && high > 20 * low)) return { type: "linear" };
  return { type: "log", tickformat: ",~g", dtick: high < 60 * low ? "D2" : Math.ceil(Math.log10(high / low) / 5) };
}

function upright(step, tone, more) {
  return { type: "line", x0: step, x1: step, y0: 0, y1: 1, yref: "paper", line: { color: tone, width: 1.2, ...more } };
}

function incidentShapes(incidents, lastStep) {
  return incidents.filter((one) => one.severity !== "info").flatMap((one) => [
    upright(one.step, colour(one.severity), one.severity === "warning" ? { dash: "dashdot" } : {}),
    {
      type: "rect", x0: one.step, x1: Math.max(one.step, Math.min(one.resolved_step ?? lastStep, lastStep)), y0: 0, y1: 1, yref: "paper",
      fillcolor: colour(one.severity), opacity: 0.07, line: { width: 0 }, layer: "below",
    },
  ]);
}

/** Charts above each other on one axis of steps. Each panel has a name, its pieces, and another run's. */
function stacked(target, panels, { height, range, shapes = [], notes = [], keep, margin }) {
  const traces = [], annotations = [...notes], share = 1 / panels.length, gap = 30 / height;
  const layout = layoutOf(height, { xaxis: stepAxis(range), shapes, annotations, hoversubplots: "axis", margin, showlegend: panels.some(({ others }) => others?.length) });
  panels.forEach(({ name, pieces = [], others = [] }, place) => {
    const suffix = place ? place + 1 : "", yaxis = `y${suffix}`, top = 1 - place * share - gap;
    const lines = linesOf(pieces, others, { yaxis }, keep, !place);
    const bad = pieces.flatMap(({ x, y }) => [...x].filter((step, at) => !Number.isFinite(y[at]) && (keep?.(step) ?? true)));
    traces.push(...(lines.length ? lines : [{ type: "scatter", x: [], y: [], yaxis, showlegend: false }]));
    const domain = [Math.max(0, 1 - (place + 1) * share), top];
    layout[`yaxis${suffix}`] = axis({ domain, fixedrange: true, nticks: 5, ...scaleFor(lines) });
    layout.xaxis.anchor = yaxis;
    if (bad.length) { // along the top, on an axis of their own
      layout[`yaxis${place + 11}`] = { overlaying: yaxis, range: [0, 1.05], visible: false, fixedrange: true };
      traces.push({
        type: "scatter", mode: "markers", x: bad, y: bad.map(() => 1), yaxis: `y${place + 11}`, name: "not finite", showlegend: false,
        marker: { symbol: "x-thin", size: 6, line: { color: colour("critical"), width: 1.2 } },
        hovertemplate: "NaN or infinite<extra></extra>",
      });
    }
    annotations.push({
      text: `<b>${inert(titled(name))}</b>${lines.length ? "" : " was not measured"}`, showarrow: false, x: 0, y: top,
      xref: "paper", yref: "paper", xanchor: "left", yanchor: "bottom", font: { color: colour("text"), size: 12 },
    });
  });
  target.querySelector(".sketch")?.remove();
  return Plotly.react(target, traces, layout, CONFIG);
}

/** The same panels as plain lines, to look at until Plotly has started. */
function sketch(target, panels, height) {
  const width = target.clientWidth, canvas = element("canvas", { width, height, className: "sketch" });
  const pen = canvas.getContext("2d"), [first, last] = fullRange() ?? [0, 1], share = (height - 34) / panels.length;
  pen.font = "12px system-ui, sans-serif";
  pen.strokeStyle = colour("line");
  pen.fillStyle = colour("text");
  panels.forEach(({ name, pieces = [] }, place) => {
    const lines = pieces.map((piece) => line(piece)), [low, high] = boundsOf(lines), top = 36 + place * share;
    const scaled = scaleFor(lines).type === "log" ? Math.log : (value) => value;
    pen.fillText(`${titled(name)}${low <= high ? `, from ${figure(low)} to ${figure(high)}` : ""}`, 58, top - 4);
    for (const { x, y } of lines) {
      pen.beginPath();
      y.forEach((value, at) => value != null && pen.lineTo(
        56 + ((width - 68) * (x[at] - first)) / (last - first),
        top + ((share - 28) * (scaled(high) - scaled(value))) / (scaled(high) - scaled(low) || 1),
      ));
      pen.stroke();
    }
  });
  target.replaceChildren(canvas);
}

/** Small charts in a grid, each drawn when it first comes near the screen. */
function smallCharts(grid, charts) {
  grid.watcher?.disconnect();
  while (grid.children.length > charts.length) {
    Plotly.purge(grid.lastChild.lastChild);
    grid.lastChild.remove();
  }
  grid.draw = (target) => {
    const { traces, legend } = charts[[...grid.children].indexOf(target)];
    const layout = layoutOf(170, { xaxis: stepAxis(view.range), yaxis: axis({ automargin: true, ...scaleFor(traces) }), showlegend: !!legend });
    grid.watcher.unobserve(target);
    Plotly.react(target.lastChild, traces, layout, CONFIG);
  };
  grid.watcher = new IntersectionObserver(
    (entries) => entries.forEach(({ target, isIntersecting }) => isIntersecting && grid.draw(target)), { rootMargin: "200px" });
  charts.forEach(({ title }, place) => {
    if (!grid.children[place]) grid.append(element("div", {}, element("h3"), element("div", { style: "height:170px" })));
    grid.children[place].firstChild.textContent = title;
    grid.watcher.observe(grid.children[place]);
  });
}

addEventListener("beforeprint", () => {
  document.body.style.setProperty("--drawn-width", `${document.body.offsetWidth}px`);
  for (const grid of document.querySelectorAll(".grid")) [...grid.children].forEach((target) => grid.draw?.(target));
});

function median(values) {
  const known = values.filter((value) => Number.isFinite(value) && value > 0).sort((a, b) => a - b);
  return known.length ? known[known.length >> 1] : NaN;
}

/** Layers down, steps across. With `usualUntil`, each layer is relative to its median before that step. */
async function heatMap(box, { layers, steps, rows }, { range, usualUntil, shapes = [], keep = () => true, onLayer }) {
  if (!box.firstChild) box.append(element("div"), element("p", { className: "note" }));
  const [target, caption] = box.children, kept = Array.from(steps, keep);
  let low = Infinity, least = Infinity, high = -Infinity, anyBad = false;
  for (const row of rows) {
    for (const value of row) {
      if (value === Infinity) anyBad = true;
      else if (value === value) [low, high] = [Math.min(low, value), Math.max(high, value)];
      if (value > 0 && value < least) least = value;
    }
  }
  const relative = usualUntil != null && low >= 0, logarithmic = relative || (low >= 0 && high > 300 * least);
  const z = rows.map((row) => {
    const usual = relative ? median([...row].filter((_, place) => steps[place] < usualUntil)) || median([...row]) : 1;
    return Array.from(row, (value, place) => {
      if (!Number.isFinite(value) || !kept[place]) return null;
      const scaled = logarithmic ? Math.log10(Math.max(value, least / 10) / usual) : value;
      return Number.isFinite(scaled) ? scaled : null;
    });
  });
  // With more layers than fit, a row shows the most extreme of several, so that no single one is lost.
  const group = Math.ceil(layers.length / 160), firsts = layers.map((_, place) => place).filter((place) => place % group === 0);
  const weight = (row, column) => (rows[row][column] === Infinity ? Infinity : z[row][column] == null ? -Infinity
    : logarithmic && !relative ? z[row][column] : Math.abs(z[row][column]));
  const shown = firsts.map((first) => Array.from(steps, (_, column) => {
    let best = first;
    for (let row = first + 1; row < Math.min(first + group, layers.length); row++) {
      if (weight(row, column) > weight(best, column)) best = row;
    }
    return best;
  }));
  const cells = (value) => shown.map((chosen) => chosen.map(value));
  const shared = { type: "heatmap", x: [...steps], y: firsts.map((_, place) => place), hoverinfo: "none" };
  const decades = { tickprefix: "1e", dtick: Math.ceil(Math.log10(high / least) / 6) || 1 };
  const bar = { thickness: 10, outlinewidth: 0, xpad: 4, ...(logarithmic && !relative ? decades : {}) };
  const colours = relative
    ? { zmin: -3, zmax: 3, colorscale: [[0, "#2563eb"], [0.5, colour("page")], [0.75, "#f59e0b"], [1, "#b91c1c"]] }
    : { colorscale: "Viridis" };
  if (relative) Object.assign(bar, { tickvals: [-3, -1, 0, 1, 3], ticktext: ["÷1000", "÷10", "1", "×10", "×1000"] });
  const traces = [{ ...shared, z: cells((row, column) => z[row][column]), colorbar: bar, showscale: !narrow(), ...colours }];
  if (anyBad) {
    const bad = cells((row, column) => (rows[row][column] === Infinity && kept[column] ? 1 : null));
    traces.push({ ...shared, z: bad, showscale: false, colorscale: [[0, "#d946ef"], [1, "#d946ef"]] });
  }
  const height = Math.min(520, 60 + 15 * layers.length), every = Math.ceil((13 * firsts.length) / (height - 34));
  const ticks = shared.y.filter((place) => place % every === 0), room = Math.floor((leftMargin(layers) - 11) / LETTER);
  const short = (name) => inert(name.length > room ? `…${name.slice(1 - room)}` : name);
  await Plotly.react(target, traces, layoutOf(height, {
    xaxis: { ...stepAxis(range), showgrid: false }, shapes, hovermode: "closest",
    margin: { l: leftMargin(layers), r: narrow() ? 12 : 84, t: 8, b: 26, autoexpand: false },
    yaxis: axis({
      autorange: "reversed", fixedrange: true, showgrid: false, tickvals: ticks, ticktext: ticks.map((at) => short(named(layers[firsts[at]]))),
    }),
  }), CONFIG);
  caption.textContent = `${byTouch() ? "Tap" : "Point at"} a cell for its value.${anyBad ? " Magenta is NaN or infinity." : ""}`;
  listen(target, "plotly_hover", ({ points: [{ pointIndex: [row, column] }] }) => {
    const layer = shown[row][column];
    caption.textContent = `${named(layers[layer])}, step ${whole(steps[column])}: ${figure(rows[layer][column])}`;
  });
  listen(target, "plotly_click", ({ points: [{ pointIndex: [row, column] }] }) => onLayer?.(layers[shown[row][column]]));
  return target;
}

function listen(target, event, listener) {
  target.removeAllListeners(event);
  target.on(event, listener);
}
