// Where the time goes: a bar for each part, and the bottleneck with its advice.
function showTiming({ timing }) {
  $("timing-section").hidden = !timing?.rows.length;
  if ($("timing-section").hidden) return;
  const bar = (share, tone) => element("div", { className: `bar ${tone}`, style: `width:${100 * Math.min(1, share)}%` });
  $("timing").replaceChildren(table(["Part", "In all", "A step", "Share", ""], timing.rows.map(([part, all, each, share]) => [
    part, all, each, `${Math.round(100 * share)}%`, bar(share, part.replace("of which ", "") === timing.bottleneck ? "warning" : ""),
  ])));
  $("advice").replaceChildren(element("b", {}, timing.headline || "No part holds this run back."), ` ${timing.advice}`);
}
