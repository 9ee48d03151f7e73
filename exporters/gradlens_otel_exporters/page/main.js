// The overview with its shared zoom, the ranks, and the order in which things load.
const REFRESH_SECONDS = given.live ? 5 : 2;
let drawing = 0; // calls that are busy with the charts
let extent = null; // of the steps, when not zoomed

const isListing = () => !held && !given.live && !view.run;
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

/** Lanes for the incidents' labels, so that none covers another. One that finds no room keeps its line only. */
function placed(incidents, range = [0, 1]) {
  const width = ($("overview").clientWidth || document.body.clientWidth - 74) - 68, lanes = [[], [], []];
  return incidents.slice(0, 100).flatMap((one) => {
    const at = (width * (one.step - range[0])) / (range[1] - range[0]), size = 10 + 7.6 * titled(one.kind).length;
    const xanchor = at + size > width ? "right" : "left", [left, right] = xanchor === "left" ? [at, at + size] : [at - size, at];
    const lane = lanes.findIndex((taken) => taken.every(([from, to]) => to < left || right < from));
    lanes[lane]?.push([left, right]);
    return lane < 0 ? [] : [{ one, lane, xanchor }];
  });
}

const showOverview = latestOnly(async () => {
  const [answer, other] = await Promise.all([source.steps(), view.other ? source.otherSteps() : null]);
  return async () => {
    const { incidents, restarts, checkpoints, thinned_until } = view.summary;
    const curves = curvesOf(answer), others = other ? curvesOf(other) : new Map(), keep = markFilter();
    const main = ["loss", "grad_norm", answer.throughput];
    const steps = [...curves.values(), ...others.values()].flat().flatMap(({ x }) => [x[0], x.at(-1), x.reduce((a, b) => Math.max(a, b))]);
    [$("first"), $("last")].forEach((end, at) => end === document.activeElement || (end.value = view.range?.[at] ?? ""));
    if ((!extent || (!view.range && !view.mark)) && steps.length) extent = [Math.min(...steps) - 0.5, Math.max(...steps) + 0.5];
    const range = view.range ?? fullRange(), inView = (step) => !range || (range[0] <= step && step <= range[1]);
    const serious = placed(incidents.filter((one) => one.severity !== "info" && inView(one.step)), range);
    const note = (x, text, tone, more) =>
      ({ x, y: 1, yref: "paper", text, showarrow: false, yanchor: "top", yshift: 6, font: { color: colour(tone) }, ...more });
    const notes = [
      ...serious.map(({ one, lane, xanchor }) => note(one.step, `<b>${inert(titled(one.kind))}</b>`, one.severity,
        { xanchor, captureevents: true, yshift: -30 - 15 * lane, bgcolor: colour("card") })),
      ...checkpoints.filter((one) => inView(one.step)).slice(-40).map((one) => note(one.step, one.healthy ? "▲" : "▽", one.healthy ? "healthy" : "critical",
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
    listen($("overview"), "plotly_clickannotation", ({ index }) => serious[index] && go({ incident: keyOf(serious[index].one) }));
    $("overview-note").replaceChildren(...[
      !byTouch() && "Drag to zoom, and double-click to zoom out. ",
      checkpoints.length && "▲ is a healthy checkpoint, and ▽ an unusable one. ",
      restarts.length && "A dashed line is a restart, and grey steps were done again. ",
      thinned_until != null && `Up to step ${whole(thinned_until)}, only the extremes are kept. `,
      other && element("b", { style: "color:var(--other)" }, `Orange dots are ${otherName()}.`),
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

const showRanks = latestOnly(async () => {
  $("ranks-section").hidden = view.summary.attempt.world_size < 2 || (!!held && heldAttempt() !== held);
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
  const overview = showOverview().then(() => Object.assign(document.body.dataset, { overview: "drawn" }));
  await Promise.all([overview, showHeat(overview)]);
  if (view.summary) await showLayer();
}

/** The verdict and the lists. False if there is nothing to draw. */
async function showSummary() {
  const { run, attempt } = view;
  let summary;
  try {
    summary = await (held || given.live ? source.summary() : inContact(source.summary()));
  } catch (error) {
    if ((given.live && !attempt) || !error.refused) throw error;
    if (run === view.run) showNothing("This run cannot be shown", error.message);
    return false;
  }
  if (run !== view.run || attempt !== view.attempt || (given.live && summary.run !== given.run)) return false;
  view.summary = summary;
  $("trouble").hidden = !summary.unstored;
  $("trouble").textContent = "This run is not being stored, so it has no charts. See the setting `store`, and the run's log.";
  showVerdict();
  showIncidents(summary);
  if (summary.unstored) return false;
  showTree(summary);
  showTiming(summary);
  showCheckpoints(summary);
  showAttempts(summary);
  const stepped = summary.last_step != null;
  if (!stepped) for (const name of ["overview", "heat", "more", "movers", "ranks"]) $(`${name}-section`).hidden = true;
  return stepped;
}

async function draw(everything) {
  drawing++;
  try {
    if (everything) for (const part of [showCharts, showParting, showMovers, showRanks]) view.summary && await part();
    else if (!view.range) await showOverview();
  } finally {
    drawing--;
  }
}

async function refresh() {
  if (await showSummary()) await draw(true);
}

function offerRuns() {
  const names = held ? [held.other?.run].filter(Boolean).map((run) => [run, run]) : listed.map((one) => [one.name, one.run]);
  const others = names.filter(([name]) => name !== view.run);
  $("home").hidden = $("run-control").hidden = !!held || !view.run || !others.length;
  $("other-control").hidden = isListing() || !others.length;
  if (isListing()) return;
  offer($("run"), names, view.run);
  offer($("other"), [["", "nothing"], ...others], view.other);
}

/** Brings the page to a view, drawing only what has changed. */
async function show(next) {
  const changed = (...words) => words.some((word) => `${next[word]}` !== `${view[word]}`);
  const [run, charts, other, heat, layer, incident] = [["run", "attempt"], ["range", "mark"], ["other"], ["figure", "rows", "relative"], ["layer"], ["incident"]].map((words) => changed(...words));
  Object.assign(view, next, { summary: view.summary });
  offerRuns();
  if (run) {
    extent = null;
    $("recording").close();
    showNothing(isListing() ? "Reading the runs" : "Reading the run");
  }
  if (isListing()) {
    if ($("search").value !== view.search) $("search").value = view.search;
    if (run && Date.now() - listedAt > 1000) await listRuns();
    return isListing() && showRuns();
  }
  if (run) await refresh();
  else if (view.summary?.last_step == null) return;
  else if (charts || other) await Promise.all([showCharts(), other && showParting()]);
  else await Promise.all([heat && showHeat(), layer && showLayer()]);
  if (view.summary && (incident || run)) await showRecording();
}

async function start() {
  const first = readAddress(), listing = !held && !given.live && listRuns().then(offerRuns);
  $("metrics").hidden = !given.live;
  if (listing && !first.run) {
    await listing;
    if (listed.length === 1 && listed[0].alone) first.run = listed[0].name;
  }
  if (given.live) keepInContact();
  const shown = show(first);
  if (!held) setInterval(showVerdict, 500);
  keepFresh();
  await Promise.all([shown, listing]);
}

async function keepFresh() {
  for (let poll = 1, drawn = ""; !held; poll++) {
    await pause(REFRESH_SECONDS);
    if (document.hidden && given.live) continue; // its contact is kept by a lighter question
    try {
      if (isListing()) {
        await listRuns();
        continue;
      }
      const before = view.summary?.attempt.state;
      if (!(await showSummary()) || drawing || document.hidden) continue;
      const { state, number, last_step } = view.summary.attempt, now = `${view.run} ${number} ${last_step}`;
      const everything = $("overview-section").hidden || state !== before || (state === "running" && poll % 8 === 0);
      if (everything || (state === "running" && now !== drawn)) draw(everything).catch(complain);
      drawn = now;
    } catch (error) {
      complain(error);
    }
  }
}

const onChange = (id, changes) => $(id).addEventListener("change", () => go(changes($(id).value)));
onChange("run", only);
onChange("attempt", (attempt) => ({ attempt, range: null, incident: "" }));
onChange("relative", () => ({ relative: $("relative").checked ? "1" : "" }));
for (const word of ["other", "mark", "figure", "rows"]) onChange(word, (value) => ({ [word]: value }));
$("search").oninput = () => go({ search: $("search").value }, true);
$("home").onclick = linkTo("", "").onclick;
$("whole").onclick = () => go({ range: null });
$("zoom").onchange = () => {
  const range = [$("first"), $("last")].map((end, at) => (end.value === "" ? extent?.[at] : +end.value));
  if (range[0] < range[1]) go({ range });
};
$("recording").onclose = () => view.summary && view.incident && !$("recording").open && go({ incident: "" });
addEventListener("popstate", () => show(readAddress()).catch(complain));
for (const query of ["(prefers-color-scheme: dark)", "(max-width: 760px)"]) {
  matchMedia(query).addEventListener("change", () => isListing() || matchMedia("print").matches || refresh().catch(complain));
}
start().catch(complain).finally(() => {
  document.body.dataset.ready = "yes";
});
