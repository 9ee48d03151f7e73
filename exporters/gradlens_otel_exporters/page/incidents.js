// The list of incidents, and an incident's recording.
const ACTED = { title: "Protection acted", symbol: "circle", sign: "●" };
const ACTIONS = new Map([
  ["skip", { title: "Update skipped", symbol: "diamond", sign: "◆" }],
  ["rollback", { title: "Rollback", symbol: "triangle-left", sign: "◀" }],
  ["give_way", { title: "Skipping stopped", symbol: "square-open", sign: "□" }],
  ["give_up", { title: "Rollbacks stopped", symbol: "square", sign: "■" }],
]);
const actionOf = (action) => ACTIONS.get(action) ?? ACTED;
const titleOf = (one) => (one.kind === "protection" ? actionOf(one.action).title : titled(one.kind));
const keyOf = ({ rank, number }) => `${rank ?? 0}-${number}`;

function advice({ explanation: told, message }) {
  if (!told) return [["", message]];
  return [["Likely cause:", told.cause === "unknown" ? `Unknown. ${told.summary}` : told.summary],
    ["Outlook:", told.outlook_summary], ["Try:", told.remedy]];
}

function some(one, many, numbers) {
  return `${numbers.length === 1 ? one : many} ${numbers.slice(0, 8).join(", ")}${numbers.length > 8 ? ` and ${whole(numbers.length - 8)} more` : ""}`;
}

/** Tiles for the layer, the operation and the batch behind an incident, as far as they are known. */
function originOf({ explanation: told, layer }) {
  const { batch, operation, first_layer = layer } = told ?? {}, blamed = batch?.rows.length > 0;
  const where = batch && `step ${whole(batch.step)}${view.summary.attempt.world_size > 1 ? `, rank ${batch.rank}` : ""}`;
  const among = blamed && batch.indices?.length > batch.rows.length ? "among " : "";
  const indices = batch?.indices?.length > 0 && among + some("dataset index", "dataset indices", batch.indices);
  const rows = blamed && some("row", "rows", batch.rows);
  const tiles = [
    first_layer != null && ["Layer", named(first_layer), "where it began"],
    operation && ["Operation", operation, "the first with NaN or infinity"],
    blamed && ["Batch", indices || rows, `${where}${indices ? `, ${rows}` : ""}: ${batch.how} in ${batch.tensor}`],
    batch && !blamed && ["Batch", "No row stands out", [where, indices].filter(Boolean).join(": ")],
    batch?.path && ["Saved batch", batch.path, "in the run's folder"],
  ].filter(Boolean);
  return tiles.length ? element("div", { className: "origin" }, ...tiles.map(([label, value, more]) =>
    element("div", {}, element("small", {}, label), element("b", {}, value), element("small", {}, more)))) : null;
}

function showIncidents({ attempt, incidents, counts, unstored }) {
  const box = $("incidents"), opened = [...box.querySelectorAll("details[open]")].map((one) => one.id);
  const until = (one) => (one.resolved_step == null ? (attempt.state === "running" ? ", open" : ", open at the end")
    : one.resolved_step === one.step ? "" : ` to ${whole(one.resolved_step)}`);
  const row = (one) => element(
    "button", { className: `incident ${one.kind === "protection" ? "action" : one.severity}`, disabled: !!unstored, onclick: () => go({ incident: keyOf(one) }) },
    element("span", { className: "badge" }, one.kind === "protection" ? `${actionOf(one.action).sign} action` : one.severity),
    element("b", {}, titleOf(one)),
    element("span", {}, `step ${whole(one.step)}${until(one)}`),
    element("span", {}, (one.rank ?? attempt.rank) === attempt.rank ? "" : `Rank ${one.rank}: `, one.message),
  );
  const group = (id, title, count, listed, open) => listed.length > 0 && element("details", { id, open: box.firstChild ? opened.includes(id) : open },
    element("summary", {}, `${title}${listed.length < count ? `; the last ${listed.length}` : ""}`), ...listed.map(row));
  const minor = incidents.filter((one) => one.severity === "info"), serious = incidents.filter((one) => one.severity !== "info");
  const actions = minor.filter((one) => one.kind === "protection");
  const gravestFirst = [...actions].sort((one, other) => (one.action === "skip") - (other.action === "skip"));
  box.hidden = !incidents.length;
  fill(box, [attempt.state, counts, incidents.map((one) => [keyOf(one), one.message, one.resolved_step])], () => [
    ...serious.map(row),
    serious.length < counts.serious && element("p", { className: "note" }, `${whole(counts.serious - serious.length)} more are in the store.`),
    group("actions", `Protection acted in ${counted(counts.actions, "step")}`, counts.actions, gravestFirst, actions.length <= 10),
    group("minor", counted(counts.info, "minor incident"), counts.info, minor.filter((one) => !actions.includes(one)), false),
  ]);
}

const showRecording = latestOnly(async () => {
  const chosen = view.summary.incidents.find((one) => keyOf(one) === view.incident);
  if (!chosen || view.summary.unstored) return $("recording").close();
  const [answer] = await Promise.all([source().incident(chosen), library()]);
  const recording = answer ?? { ...heldAttempt().steps, incident: chosen };
  return () => view.incident === keyOf(chosen) && openRecording(recording);
});

/** A page with no server holds some recordings only. The others have no `layers`, and the whole run's curves. */
async function openRecording(answer) {
  const { incident, objective } = answer, told = incident.explanation, dialog = $("recording");
  const facts = [["What", [incident.message]]];
  if (told) facts.push(["Evidence", told.evidence], ...advice(incident).map(([label, text]) => [label.slice(0, -1), [text].filter(Boolean)]));
  const [lines, heat] = [element("div"), element("div")], matrix = answer.layers && matrixOf(answer.layers);
  purge(dialog);
  dialog.replaceChildren(
    element("div", { className: "heading" },
      element("h2", { id: "recording-title" }, `${titleOf(incident)} at step ${whole(incident.step)}`),
      element("button", { onclick: () => dialog.close() }, "Close")),
    originOf(incident) ?? "",
    element("dl", {}, ...facts.filter(([, texts]) => texts.length).flatMap(([label, texts]) =>
      [element("dt", {}, label), ...texts.map((text) => element("dd", {}, text))])),
    lines,
    element("h3", {}, matrix?.layers.length ? "Each layer's gradient norm, over its median before the onset" : ""),
    heat,
  );
  if (!dialog.open) dialog.showModal();
  const curves = curvesOf(answer), names = [objective, "loss", "grad_norm", "learning_rate"].filter(Boolean);
  const steps = matrix ? [...curves.values()].flat().flatMap(({ x }) => [...x]) : [incident.step - 200, incident.detected_step + 50];
  if (!steps.length) return;
  const range = [Math.min(...steps) - 0.5, Math.max(...steps) + 0.5];
  const shapes = [upright(incident.step, colour(incident.severity), { dash: "dot" })];
  const margin = { l: leftMargin(matrix?.layers), r: narrow() ? 12 : 84, t: 4, b: 26 };
  const panels = names.map((name) => ({ name, pieces: curves.get(name), objective: name === objective }));
  await stacked(lines, panels, { height: 100 * names.length, range, shapes, margin });
  if (!matrix?.layers.length) return;
  const map = await heatMap(heat, matrix, { range, usualUntil: incident.step, shapes });
  for (const [one, other] of [[lines, map], [map, lines]]) {
    listen(one, "plotly_relayout", (change) => {
      if (!("xaxis.range" in change)) Plotly.relayout(other, { "xaxis.range": [...one.layout.xaxis.range] });
    });
  }
}
