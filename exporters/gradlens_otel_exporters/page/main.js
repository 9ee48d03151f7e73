// The overview with its shared zoom, the ranks, and the order in which things load.
const REFRESH_SECONDS = given.live ? 5 : 2;
let drawing = 0; // calls that are busy with the charts
let extent = null; // of the steps, when not zoomed

const fullRange = () => extent ?? undefined;

function showHeader({ run, attempt, restarts = [], marks = [] }, state) {
  document.title = `${run} - gradlens-otel`;
  $("name").textContent = run;
  $("about").textContent = [
    state,
    attempt.last_step != null && `step ${whole(attempt.last_step)}`,
    attempt.training && `${attempt.training} training`,
    attempt.objective && `judged by ${attempt.objective}`,
    attempt.world_size > 1 && `rank ${attempt.rank} of ${attempt.world_size}`,
    restarts.length && counted(restarts.length, "restart"),
    attempt.redone_steps && `${counted(attempt.redone_steps, "step")} lost to going back`,
    attempt.goodput != null && `goodput ${Math.round(100 * attempt.goodput)}%`,
  ].filter(Boolean).join(" · ");
  $("mark-control").hidden = !marks.length;
  offer($("mark"), [["", "all steps"], ...marks.map(([label]) => [label, label])], view.mark);
}

const showOverview = latestOnly(async () => {
  const [answer, other] = await Promise.all([source.steps(), view.other ? source.otherSteps() : null]);
  return async () => {
    const { incidents, restarts, checkpoints, thinned_until } = view.summary;
    const curves = curvesOf(answer), others = other ? curvesOf(other) : new Map(), keep = markFilter();
    const main = ["loss", "grad_norm", answer.throughput];
    const steps = [...curves.values(), ...others.values()].flat().flatMap(({ x }) => [x[0], x.at(-1), x.reduce((a, b) => Math.max(a, b))]);
    if (!view.range && !view.mark && steps.length) extent = [Math.min(...steps) - 0.5, Math.max(...steps) + 0.5];
    const range = view.range ?? fullRange(), inView = (step) => !range || (range[0] <= step && step <= range[1]);
    const serious = incidents.filter((one) => one.severity !== "info" && inView(one.step)).slice(0, 30);
    const note = (x, text, tone, more) =>
      ({ x, y: 1, yref: "paper", text, showarrow: false, yanchor: "top", yshift: 6, font: { color: colour(tone) }, ...more });
    const notes = [
      ...serious.map((one) => note(one.step, `<b>${inert(one.kind)}</b>`, one.severity,
        { xanchor: range && one.step > 0.15 * range[0] + 0.85 * range[1] ? "right" : "left", captureevents: true })),
      ...checkpoints.filter((one) => inView(one.step)).slice(-40).map((one) => note(one.step, "▲", one.healthy ? "healthy" : "critical",
        { y: 0, yanchor: "bottom", yshift: -4, hovertext: `${one.healthy ? "Healthy" : "Unusable"} checkpoint, step ${whole(one.step)}` })),
    ];
    const shapes = [
      ...incidentShapes(incidents, Math.max(view.summary.last_step, extent?.[1] ?? 0)),
      ...restarts.filter((one) => one.step != null).map((one) => upright(one.step, colour("faint"), { dash: "dash" })),
    ];
    // Only what is in view sets a panel's scale.
    const visible = (pieces = []) => (!held || !view.range ? pieces : pieces.map(({ x, y, ...more }) => {
      const near = (_, at) => inView(x[at]) || inView(x[at - 1]) || inView(x[at + 1]);
      return { x: x.filter(near), y: y.filter(near), ...more };
    }));
    const panels = main.map((name) => ({ name, pieces: visible(curves.get(name)), others: visible(others.get(name)) }));
    $("overview-section").hidden = false;
    if (!window.Plotly) sketch($("overview"), panels, 480);
    await library();
    await stacked($("overview"), panels, { height: 480, range, shapes, notes, keep, margin: { l: 56, r: 12, t: 8, b: 26 } });
    listen($("overview"), "plotly_relayout", onZoom);
    listen($("overview"), "plotly_clickannotation", ({ index }) => serious[index] && openRecording(serious[index]).catch(complain));
    $("overview-note").replaceChildren(...[
      "Drag to zoom, and double-click to zoom out. ",
      checkpoints.length && "▲ is a checkpoint. ",
      restarts.length && "A dashed line is a restart, and grey steps were done again. ",
      thinned_until != null && `Up to step ${whole(thinned_until)}, only the extremes are kept. `,
      other && element("b", { style: "color:var(--other)" }, `Orange is ${view.other}.`),
    ].filter(Boolean));
    const rest = [...curves.keys()].filter((name) => !main.includes(name) && !name.endsWith("_per_second"));
    $("more-section").hidden = !rest.length;
    smallCharts($("more"), rest.map((name) => ({
      title: titled(name),
      traces: [...visible(others.get(name)).map((piece) => line(piece, colour("other"))),
        ...visible(curves.get(name)).map((piece) => line(piece, colour("line"), {}, keep))],
    })));
  };
});

function onZoom(change) {
  if ("xaxis.range[0]" in change) view.range = [change["xaxis.range[0]"], change["xaxis.range[1]"] ?? view.range?.[1] ?? extent[1]];
  else if ("xaxis.range[1]" in change) view.range = [view.range?.[0] ?? extent[0], change["xaxis.range[1]"]];
  else if (change["xaxis.autorange"]) view.range = null;
  else return;
  showCharts().catch(complain);
}

const showRanks = latestOnly(async () => {
  $("ranks-section").hidden = view.summary.attempt.world_size < 2;
  if ($("ranks-section").hidden) return;
  const [{ ranks }] = await Promise.all([source.ranks(), library()]);
  return () => {
    const drawn = ranks.filter((one) => one.curves).map((one) => [one.rank, curvesOf(one)]);
    smallCharts($("rank-charts"), ["loss", "step_seconds"].map((name) => ({
      title: titled(name), legend: true,
      traces: drawn.flatMap(([rank, curves], place) => curves.get(name).map((piece, at) =>
        line(piece, `hsl(${(215 + 137 * place) % 360},65%,55%)`, { name: `rank ${rank}`, showlegend: !at, legendgroup: `${rank}` }))),
    })));
    $("ranks").replaceChildren(table(
      ["Rank", "Host", "State", "Last step", "Recent loss", "Recent seconds a step", "Incidents"],
      ranks.map((one) => [whole(one.rank), one.host, one.state, whole(one.last_step), figure(one.loss),
        figure(one.step_seconds), whole(one.incidents)]),
    ));
  };
});

function showCheckpoints({ checkpoints }) {
  $("checkpoints-section").hidden = !checkpoints.length;
  $("checkpoints").replaceChildren(table(["Step", "Health", "Saved", "Path"], [...checkpoints].reverse().map((one) => [
    whole(one.step),
    element("span", { className: `badge ${one.healthy ? "healthy" : "critical"}` }, one.healthy ? "healthy" : ["present", "unchecked"].includes(one.file) ? "unhealthy" : one.file),
    new Date(1000 * one.time).toLocaleString(), one.path ?? "withheld",
  ])));
}

async function showCharts() {
  await showOverview();
  document.body.dataset.overview = "drawn";
  for (const show of [showHeat, showLayer]) view.summary && await show();
}

/** The verdict and the lists. False if there is nothing to draw. */
async function showSummary() {
  const { run } = view;
  let summary;
  try {
    summary = await (held || given.live ? source.summary() : inContact(source.summary()));
  } catch (error) {
    if (given.live || !error.refused) throw error;
    if (run === view.run) showNothing("This run cannot be shown", error.message);
    return false;
  }
  if (run !== view.run || (given.live && summary.run !== given.run)) return false;
  view.summary = summary;
  $("trouble").hidden = !summary.unstored;
  $("trouble").textContent = "This run is not being stored, so it has no charts. See the setting `store`, and the run's log.";
  showVerdict();
  showIncidents(summary);
  if (summary.unstored) return false;
  showTree(summary);
  showCheckpoints(summary);
  const stepped = summary.last_step != null;
  if (!stepped) for (const name of ["overview", "heat", "more", "movers", "ranks"]) $(`${name}-section`).hidden = true;
  return stepped;
}

async function draw(everything) {
  drawing++;
  try {
    if (everything) for (const show of [showCharts, showMovers, showRanks]) view.summary && await show();
    else if (!view.range) await showOverview();
  } finally {
    drawing--;
  }
}

async function refresh() {
  if (await showSummary()) await draw(true);
}

async function start() {
  $("metrics").hidden = !given.live;
  view.other = held?.other?.run ?? "";
  if (!held && !given.live) {
    const names = (await ask("runs")).map((one) => one.name), wanted = new URLSearchParams(location.search).get("run");
    if (!names.length && wanted == null) return showNothing("There are no runs here yet");
    view.run = wanted ?? names[0];
    $("other-control").hidden = names.length < 2;
    $("run-control").hidden = names.every((name) => name === view.run);
    offer($("run"), names.map((name) => [name, name]), view.run);
    offer($("other"), [["", "nothing"], ...names.map((name) => [name, name])], "");
  }
  if (given.live) keepInContact();
  if (!held) setInterval(showVerdict, 500);
  keepFresh();
  await refresh();
}

async function keepFresh() {
  for (let turn = 1, drawn = ""; !held && (given.live || view.run); turn++) {
    await pause(REFRESH_SECONDS);
    if (document.hidden && given.live) continue; // its contact is kept by a lighter question
    try {
      const before = view.summary?.attempt.state;
      if (!(await showSummary()) || drawing || document.hidden) continue;
      const { state, number, last_step } = view.summary.attempt, now = `${view.run} ${number} ${last_step}`;
      const everything = $("overview-section").hidden || state !== before || (state === "running" && turn % 8 === 0);
      if (everything || (state === "running" && now !== drawn)) draw(everything).catch(complain);
      drawn = now;
    } catch (error) {
      complain(error);
    }
  }
}

const onChange = (id, action) => $(id).addEventListener("change", () => action($(id).value).catch(complain));
onChange("run", (run) => {
  Object.assign(view, { run, mark: "", range: null, layer: null });
  extent = null;
  showNothing("Reading the run");
  history.replaceState(null, "", `?${new URLSearchParams({ run })}`);
  return refresh();
});
onChange("other", (other) => Object.assign(view, { other }) && showOverview());
onChange("mark", (mark) => Object.assign(view, { mark }) && showCharts());
onChange("figure", () => showHeat());
onChange("relative", () => showHeat());
for (const query of ["(prefers-color-scheme: dark)", "(max-width: 760px)"]) {
  matchMedia(query).addEventListener("change", () => refresh().catch(complain));
}
start().catch(complain).finally(() => {
  document.body.dataset.ready = "yes";
});
