// Line charts, and what all charts share.
let loading;
const afterPaint = (work) => (document.hidden ? work() : setTimeout(work, 60)); // timers sleep in a hidden tab

/** Plotly blocks the page for a second or more as it starts, so what is there by now is painted first. */
function library() {
  return (loading ??= new Promise((resolve, reject) => afterPaint(() => {
    const onerror = () => {
      loading = null;
      reject(new Error("Plotly did not load, so there are no charts."));
    };
    document.head.append(element("script", isFile ? { text: $("library").text } : { src: "plotly.js", onload: resolve, onerror }));
    if (isFile) resolve();
  })));
}

const CONFIG = { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false };

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const onPaper = () => document.documentElement.classList.contains("paper");
const narrow = () => !onPaper() && innerWidth < 760;
const byTouch = () => narrow() || matchMedia("(pointer: coarse)").matches; // there a swipe must scroll
const LETTER = 6.6; // pixels
const leftMargin = (labels = []) => Math.min((narrow() ? 0.52 : 0.3) * (onPaper() ? 760 : innerWidth), Math.max(56, 12 + LETTER * Math.max(0, ...labels.map((one) => named(one).length))));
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
    ...pieces.map((piece, at) => line(piece, colour("line"), { ...more, ...name(ownName(), !at) }, keep)),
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

/** Crosses at the steps whose value is not finite. */
function crosses(pieces, tone, name, keep = () => true) {
  const x = pieces.flatMap(({ x, y }) => [...x].filter((step, at) => !Number.isFinite(y[at]) && keep(step)));
  return { x, name, marker: { symbol: "x-thin", size: 6, line: { color: colour(tone), width: 1.2 } }, hovertemplate: "%{fullData.name}<extra></extra>" };
}

/** Charts above each other on one axis of steps. Each panel has a name, its pieces, another run's, and marks. */
function stacked(target, panels, { height, range, shapes = [], notes = [], keep, margin }) {
  const traces = [], annotations = [...notes], share = 1 / panels.length, gap = 30 / height;
  const layout = layoutOf(height, { xaxis: stepAxis(range), shapes, annotations, hoversubplots: "axis", margin, showlegend: panels.some(({ others }) => others?.length) });
  panels.forEach(({ name, pieces = [], others = [], marks = [], objective }, place) => {
    const suffix = place ? place + 1 : "", yaxis = `y${suffix}`, top = 1 - place * share - gap;
    const lines = linesOf(pieces, others, { yaxis }, keep, !place);
    const rows = [
      [crosses(pieces, "critical", "NaN or infinite", keep)],
      [crosses(others.filter(({ redone }) => !redone), "other", `NaN or infinite in ${inert(otherName() ?? "")}`)],
      marks,
    ].filter((row) => row[0]?.x.length);
    traces.push(...(lines.length ? lines : [{ type: "scatter", x: [], y: [], yaxis, showlegend: false }]));
    const domain = [Math.max(0, 1 - (place + 1) * share), top];
    layout[`yaxis${suffix}`] = axis({ domain, fixedrange: true, nticks: 5, ...scaleFor(lines) });
    layout.xaxis.anchor = yaxis;
    if (rows.length) layout[`yaxis${place + 11}`] = { overlaying: yaxis, range: [0, 1.05], visible: false, fixedrange: true };
    rows.forEach((row, below) => traces.push(...row.map((one) => ( // along the top, on an axis of their own
      { type: "scatter", mode: "markers", y: one.x.map(() => 1 - 0.08 * below), yaxis: `y${place + 11}`, showlegend: false, ...one }))));
    annotations.push({
      text: `<b>${inert(titled(name))}</b>${!lines.length ? " was not measured" : objective ? ", the objective" : ""}`, showarrow: false, x: 0, y: top,
      xref: "paper", yref: "paper", xanchor: "left", yanchor: "bottom", font: { color: colour("text"), size: 12 },
    });
  });
  target.querySelector(".sketch")?.remove();
  return plot(target, traces, layout);
}

/** When the window is resized, Plotly forgets the layout's height and takes the box's. */
function plot(target, traces, layout) {
  target.style.height = `${layout.height}px`;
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
    plot(target.lastChild, traces, layout);
  };
  grid.watcher = new IntersectionObserver(
    (entries) => entries.forEach(({ target, isIntersecting }) => isIntersecting && grid.draw(target)), { rootMargin: "200px" });
  charts.forEach(({ title }, place) => {
    if (!grid.children[place]) grid.append(element("div", {}, element("h3"), element("div", { style: "height:170px" })));
    grid.children[place].firstChild.textContent = title;
    grid.watcher.observe(grid.children[place]);
  });
}

function purge(box) {
  for (const chart of [box, ...box.querySelectorAll(".js-plotly-plot")]) if (chart.data) Plotly.purge(chart);
}

/** Draws all again at its present width and in the present colours. It awaits no event, so a print waits for it. */
async function repaint() {
  if (!window.Plotly || !view.summary) return;
  purge(document.body);
  for (const draw of drawings.values()) await draw?.();
  if (onPaper()) for (const grid of document.querySelectorAll(".grid")) [...grid.children].forEach((target) => grid.draw?.(target));
}

for (const event of ["beforeprint", "afterprint"]) {
  addEventListener(event, () => {
    document.documentElement.classList.toggle("paper", event === "beforeprint");
    repaint().catch(complain);
  });
}
for (const query of ["(prefers-color-scheme: dark)", "(max-width: 760px)"]) {
  matchMedia(query).addEventListener("change", () => onPaper() || repaint().catch(complain));
}

function listen(target, event, listener) {
  target.removeAllListeners(event);
  target.on(event, listener);
}
