// The main curves with all that is marked on them, and their shared zoom.
let extent = null; // of the steps, when not zoomed

const fullRange = () => extent ?? undefined;
const checkpointText = (one) => `${one.healthy ? "Healthy" : "Unusable"} checkpoint, step ${whole(one.step)}`;

/** Lanes for the incidents' labels, so that none covers another. One that finds no room keeps its line only. */
function placed(incidents, range = [0, 1]) {
  const width = ($("overview").clientWidth || document.body.clientWidth - 74) - 68, lanes = [[], [], []];
  return incidents.slice(0, 100).flatMap((one) => {
    const at = (width * (one.step - range[0])) / (range[1] - range[0]), size = 10 + 7.6 * titleOf(one).length;
    const xanchor = at + size > width ? "right" : "left", [left, right] = xanchor === "left" ? [at, at + size] : [at - size, at];
    const lane = lanes.findIndex((taken) => taken.every(([from, to]) => to < left || right < from));
    lanes[lane]?.push([left, right]);
    return lane < 0 ? [] : [{ one, lane, xanchor }];
  });
}

/** Only what is in view sets a panel's scale. */
function visible(pieces = []) {
  const [first, last] = view.range ?? [];
  return !held || !view.range ? pieces : pieces.map(({ x, y, ...more }) => {
    const near = (_, at) => [at - 1, at, at + 1].some((place) => first <= x[place] && x[place] <= last);
    return { x: x.filter(near), y: y.filter(near), ...more };
  });
}

/** A symbol for each of protection's actions, above the first panel's curve. */
function actionMarks(actions) {
  return [...new Set(actions.map(([, action]) => action))].map((action) => {
    const { title, symbol } = actionOf(action), x = actions.filter((one) => one[1] === action).map(([step]) => step);
    return { x, name: title, marker: { symbol, size: 8, color: colour("action") }, hovertemplate: `${title}<extra></extra>` };
  });
}

const showOverview = latestOnly(async () => {
  const [answer, other] = await Promise.all([source().steps(), view.other ? source().otherSteps() : null]);
  return async () => {
    const { incidents, actions, restarts, checkpoints, thinned_until } = view.summary;
    const curves = curvesOf(answer), others = other ? curvesOf(other) : new Map(), keep = markFilter();
    const main = [answer.objective, "loss", "grad_norm", answer.throughput].filter(Boolean), height = 160 * main.length;
    const steps = [...curves.values(), ...others.values()].flat().flatMap(({ x }) => [x[0], x.at(-1), x.reduce((a, b) => Math.max(a, b))]);
    [$("first"), $("last")].forEach((end, at) => end === document.activeElement || (end.value = view.range?.[at] ?? ""));
    if ((!extent || (!view.range && !view.mark)) && steps.length) extent = [Math.min(...steps) - 0.5, Math.max(...steps) + 0.5];
    const range = view.range ?? fullRange(), inView = (step) => !range || (range[0] <= step && step <= range[1]);
    const labelled = placed(incidents.filter((one) => (one.severity !== "info" || (one.action ?? "skip") !== "skip") && inView(one.step)), range);
    const note = (x, text, tone, more) =>
      ({ x, y: 1, yref: "paper", text, showarrow: false, yanchor: "top", yshift: 6, font: { color: colour(tone) }, ...more });
    const notes = [
      ...labelled.map(({ one, lane, xanchor }) => note(one.step, `<b>${inert(titleOf(one))}</b>`, one.action ? "action" : one.severity,
        { xanchor, captureevents: true, yshift: -42 - 15 * lane, bgcolor: colour("card") })),
      ...checkpoints.filter((one) => inView(one.step)).slice(-40).map((one) => note(one.step, one.healthy ? "▲" : "▽", one.healthy ? "healthy" : "critical",
        { y: 0, yanchor: "bottom", yshift: -4, hovertext: checkpointText(one) })),
    ];
    const shapes = [
      ...incidentShapes(incidents, Math.max(view.summary.last_step, extent?.[1] ?? 0)),
      ...restarts.filter((one) => one.step != null).map((one) => upright(one.step, colour("faint"), { dash: "dash" })),
      ...actions.filter(([, action]) => action && action !== "skip").slice(-100).map(([step]) => upright(step, colour("action"), { dash: "dot" })),
    ];
    const panels = main.map((name) => ({ name, pieces: visible(curves.get(name)), others: visible(others.get(name)), objective: name === answer.objective }));
    const marks = (panels[0].marks = actionMarks(actions));
    $("overview-section").hidden = false;
    if (!window.Plotly) sketch($("overview"), panels, height);
    await library();
    await stacked($("overview"), panels, { height, range, shapes, notes, keep, margin: { l: 56, r: 12, t: 8, b: 26 } });
    listen($("overview"), "plotly_relayout", onZoom);
    listen($("overview"), "plotly_clickannotation", ({ index }) => labelled[index] && go({ incident: keyOf(labelled[index].one) }));
    const anyBad = (key) => panels.some((panel) => panel[key].some(({ y }) => !y.every(Number.isFinite)));
    const signs = marks.map(({ name }) => `${[...ACTIONS.values(), ACTED].find(({ title }) => title === name).sign} ${name.toLowerCase()}`);
    $("overview-note").replaceChildren(...[
      !byTouch() && !onPaper() && "Drag to zoom, and double-click to zoom out. ",
      (anyBad("pieces") || anyBad("others")) && "× is NaN or infinity. ",
      checkpoints.length && "▲ is a healthy checkpoint, and ▽ an unusable one. ",
      marks.length && element("span", { style: "color:var(--action)" }, `${signs.join(", ")}. `),
      restarts.length && "A dashed line is a restart, and grey steps were done again. ",
      thinned_until != null && `Up to step ${whole(thinned_until)}, only the extremes are kept. `,
      other && element("b", { style: "color:var(--other)" }, `Orange dots${anyBad("others") ? " and crosses" : ""} are ${otherName()}.`),
    ].filter(Boolean));
    const rest = [...curves.keys()].filter((name) => !main.includes(name) && !name.endsWith("_per_second"));
    $("more-section").hidden = !rest.length;
    smallCharts($("more"), rest.map((name) => ({
      title: titled(name),
      traces: linesOf(visible(curves.get(name)), visible(others.get(name)), {}, keep), legend: !!other,
    })));
  };
});

function onZoom(change) {
  const [first, last] = view.range ?? extent ?? [], rounded = (step) => Math.round(10 * step) / 10;
  if (change["xaxis.autorange"]) go({ range: null });
  else if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) go({ range: [change["xaxis.range[0]"] ?? first, change["xaxis.range[1]"] ?? last].map(rounded) });
}
