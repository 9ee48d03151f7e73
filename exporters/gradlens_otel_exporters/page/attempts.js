// A run's attempts on one axis of steps, with their checkpoints, how each ended and what followed.
const TROUBLES = { crash: "a crash", stall: "a stall", blowup: "a blow-up" };
const ENDS = { failed: "critical", lost: "critical", finished: "healthy" };

function lasted(seconds) {
  const [size, unit] = [[3600, "hour"], [60, "minute"]].find(([size]) => seconds >= 2 * size) ?? [1, "second"];
  return seconds < 1 ? "less than a second" : counted(Math.round(seconds / size), unit);
}

function storyOf(one) {
  const steps = one.last_step == null ? "no step" : `steps ${whole(one.first_step)} to ${whole(one.last_step)}`;
  const error = one.error_type ? ` with ${one.error_type}${one.error_message ? `: ${one.error_message}` : ""}` : "";
  const from = one.restart_step == null ? "the start" : `step ${whole(one.restart_step)}`;
  return [
    element("p", {}, element("span", { className: `badge ${ENDS[one.state] ?? "info"}` }, one.state), `${error.replace(/\.$/, "")}${error && "."} `,
      one.restart_cause && element("b", {}, `After ${TROUBLES[one.restart_cause]}, it was started again from ${from}, losing ${counted(one.lost_steps, "step")}. `),
      [one.not_restarted, ...Object.values(one.notes)].filter(Boolean).join(" ")),
    element("p", { className: "note" }, `Began ${clockTime(1000 * one.started)} on ${one.host}${one.continues ? `, resumed attempt ${one.continues}` : ""}, `
      + `and made ${steps} in ${lasted(one.updated - one.started)}.`),
  ];
}

/** The steps that count, those that the next attempt did again, and the checkpoints that it saved. */
function trackOf(one, next, checkpoints, [first, last]) {
  const at = (step) => (100 * (Math.max(step, first) - first)) / (last - first || 1);
  const piece = (from, to, className) => from < to && element("div", { className, style: `left:${at(from)}%;width:${at(to) - at(from)}%` });
  const resumed = next?.continues === one.number && next.first_step != null ? next.first_step - 1 : one.restart_cause ? one.restart_step ?? 0 : one.last_step;
  const kept = Math.max(one.first_step - 1, Math.min(resumed, one.last_step));
  const own = checkpoints.filter(({ time }) => time >= one.started && !(time >= next?.started));
  return element("div", { className: "track" }, ...(one.last_step == null ? [] : [
    piece(one.first_step - 1, kept, "bar"), piece(kept, one.last_step, "bar lost"),
    ...own.map((saved) => element("span", { className: saved.healthy ? "healthy" : "critical", style: `left:${at(saved.step)}%`, title: checkpointText(saved) }, saved.healthy ? "▲" : "▽")),
  ]));
}

function showAttempts({ attempt, attempts = [], checkpoints }) {
  const latest = (held?.summary.attempt ?? attempts.at(-1))?.number;
  const canShow = (one) => !held || one.number === latest || held.attempts.some((other) => other.summary.attempt.number === one.number);
  const key = (one) => (one.number === latest ? "" : `${one.number}`);
  $("attempt-control").hidden = $("attempts-section").hidden = attempts.length < 2;
  offer($("attempt"), attempts.filter(canShow).map((one) => [key(one), `${one.number}: ${one.state}`]), key(attempt));
  const stepped = attempts.filter((one) => one.last_step != null);
  const span = [Math.min(...stepped.map((one) => one.first_step)) - 1, Math.max(...stepped.map((one) => one.last_step))];
  fill($("attempts"), [attempt.number, attempts, checkpoints], () => [
    stepped.length > 0 && element("div", { className: "ends note" }, ...span.map((step) => element("span", {}, `step ${whole(step)}`))),
    ...attempts.map((one, place) => element("div", { className: "attempt" },
      element("button", { disabled: !canShow(one), onclick: () => go({ attempt: key(one), range: null, incident: "" }).then(() => $("attempt").focus()) },
        `Attempt ${one.number}${one.number === attempt.number ? " (shown)" : ""}`),
      element("div", {}, trackOf(one, attempts[place + 1], checkpoints, span), ...storyOf(one)))),
  ]);
}
