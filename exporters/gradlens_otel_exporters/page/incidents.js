// The list of incidents, and an incident's recording.
function advice({ explanation: told, message }) {
  if (!told) return [["", message]];
  return [["Likely cause:", told.cause === "unknown" ? `Unknown. ${told.summary}` : told.summary],
    ["Outlook:", told.outlook_summary], ["Try:", told.remedy]];
}

const keyOf = ({ rank, number }) => `${rank ?? 0}-${number}`;

async function showRecording() {
  const chosen = view.summary.incidents.find((one) => keyOf(one) === view.incident);
  if (chosen) await openRecording(chosen);
  else $("recording").close();
}

function showIncidents({ attempt, incidents, counts, unstored }) {
  const box = $("incidents"), content = JSON.stringify(incidents.map((one) => [one.message, one.resolved_step, attempt.state]));
  box.hidden = !incidents.length;
  if (box.content === content) return;
  box.content = content;
  const row = (one) => element(
    "button", { className: `incident ${one.severity}`, disabled: !!unstored, onclick: () => go({ incident: keyOf(one) }) },
    element("span", { className: "badge" }, one.severity),
    element("b", {}, titled(one.kind)),
    element("span", {}, `step ${whole(one.step)}${one.resolved_step == null ? (attempt.state === "running" ? ", open" : ", open at the end") : ` to ${whole(one.resolved_step)}`}`),
    element("span", {}, (one.rank ?? attempt.rank) === attempt.rank ? "" : `Rank ${one.rank}: `, one.message),
  );
  const minor = incidents.filter((one) => one.severity === "info"), serious = incidents.filter((one) => one.severity !== "info");
  const parts = serious.map(row), open = box.querySelector("details")?.open ?? false;
  if (serious.length < counts.serious) {
    parts.push(element("p", { className: "note" }, `${whole(counts.serious - serious.length)} more are in the store.`));
  }
  if (minor.length) {
    const title = `${counted(counts.info, "minor incident")}${minor.length < counts.info ? `; the last ${minor.length}` : ""}`;
    parts.push(element("details", { open }, element("summary", {}, title), ...minor.map(row)));
  }
  box.replaceChildren(...parts);
}

async function openRecording(listed) {
  const [answer] = await Promise.all([source.incident(listed), library()]);
  const incident = answer?.incident ?? listed, told = incident.explanation, dialog = $("recording");
  const facts = [["What", [incident.message]]];
  if (told) facts.push(["Evidence", told.evidence], ...advice(incident).map(([label, text]) => [label.slice(0, -1), [text]]));
  const [lines, heat] = [element("div"), element("div")], matrix = answer && matrixOf(answer.layers);
  dialog.querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
  dialog.replaceChildren(
    element("div", { className: "heading" },
      element("h2", { id: "recording-title" }, `${titled(incident.kind)} at step ${whole(incident.step)}`),
      element("button", { onclick: () => dialog.close() }, "Close")),
    element("dl", {}, ...facts.filter(([, texts]) => texts.length).flatMap(([label, texts]) =>
      [element("dt", {}, label), ...texts.map((text) => element("dd", {}, text))])),
    lines,
    element("h3", {}, matrix?.layers.length ? "Each layer's gradient norm, over its median before the onset" : ""),
    heat,
  );
  if (!dialog.open) dialog.showModal();
  const curves = curvesOf(answer ?? heldAttempt().steps), names = ["loss", "grad_norm", "learning_rate"];
  const steps = answer ? [...curves.values()].flat().flatMap(({ x }) => [...x]) : [incident.step - 200, incident.detected_step + 50];
  if (!steps.length) return;
  const range = [Math.min(...steps) - 0.5, Math.max(...steps) + 0.5];
  const shapes = [upright(incident.step, colour(incident.severity), { dash: "dot" })];
  const margin = { l: leftMargin(matrix?.layers), r: narrow() ? 12 : 84, t: 4, b: 26 };
  await stacked(lines, names.map((name) => ({ name, pieces: curves.get(name) })), { height: 300, range, shapes, margin });
  if (!matrix?.layers.length) return;
  const map = await heatMap(heat, matrix, { range, usualUntil: incident.step, shapes });
  for (const [one, other] of [[lines, map], [map, lines]]) {
    listen(one, "plotly_relayout", (change) => {
      if (!("xaxis.range" in change)) Plotly.relayout(other, { "xaxis.range": [...one.layout.xaxis.range] });
    });
  }
}
