// The heat map, the module tree with each layer's curves, and the layers that moved most.
const blockOf = (layer) => layer.match(/^(.*?\.)??\d+(?=\.)/)?.[0] ?? layer.split(".")[0];

function chosenRows({ layers, steps, rows }, choice, series) {
  const groups = new Map();
  layers.forEach((layer, at) => {
    const name = choice === "blocks" ? blockOf(layer) : layer;
    if (!choice.startsWith("in ") || isWithin(layer, choice.slice(3))) groups.set(name, [...(groups.get(name) ?? []), rows[at]]);
  });
  return { layers: [...groups.keys()], steps, rows: [...groups.values()].map((some) => joinRows(some, series)) };
}

/** Its figures are fetched at once, and drawn `after` the overview, which sets the range. */
const showHeat = latestOnly(async (after) => {
  const { figures, incidents } = view.summary;
  $("heat-section").hidden = !figures.length;
  if (!figures.length) return;
  const chosen = [view.figure, "gradient_norm", figures[0]].find((name) => figures.includes(name));
  offer($("figure"), figures.map((name) => [name, titled(name)]), chosen);
  const [answer] = await Promise.all([source().layers(chosen), library(), after]);
  return async () => {
    const shapes = incidents.filter((one) => one.severity !== "info").map((one) => upright(one.step, colour(one.severity)));
    const matrix = matrixOf(answer), blocks = [...new Set(matrix.layers.map(blockOf))].filter((block) => !matrix.layers.includes(block));
    const choices = [["", "every layer"], ...(blocks.length ? [["blocks", "blocks"]] : []), ...blocks.map((block) => [`in ${block}`, `in ${named(block)}`])];
    const rows = choices.some(([value]) => value === view.rows) ? view.rows : "";
    offer($("rows"), choices, rows);
    $("rows").parentElement.hidden = !blocks.length;
    $("relative").checked = !!view.relative;
    const target = await heatMap($("heat"), chosenRows(matrix, rows, chosen), {
      range: view.range ?? fullRange(), usualUntil: view.relative ? Infinity : null, shapes, keep: markFilter(),
      onLayer: (name) => (blocks.includes(name) ? go({ rows: `in ${name}`, layer: name }) : goToLayer(name)),
    });
    listen(target, "plotly_relayout", onZoom);
  };
});

function showTree({ modules }) {
  const content = JSON.stringify(modules);
  $("modules-section").hidden = !view.summary.figures.length;
  if ($("tree").content === content) return;
  $("tree").content = content;
  const nodes = new Map(), top = [];
  for (const [name, type, parameters] of modules) {
    const node = { name, type, parameters, children: [] };
    let path = name, parent;
    while (!parent && path.includes(".")) parent = nodes.get((path = path.slice(0, path.lastIndexOf("."))));
    node.short = parent ? name.slice(path.length + 1) : name;
    (parent ?? nodes.get("(root)") ?? { children: top }).children.push(node);
    nodes.set(name, node);
  }
  const total = (node) => node.children.reduce((sum, child) => sum + total(child), node.parameters);
  const item = (node, depth) => {
    const size = total(node) ? `, ${whole(total(node))}` : "";
    const button = element("button", { value: node.name, onclick: () => go({ layer: node.name }) },
      `${named(node.short)} `, element("small", {}, node.type + size));
    if (!node.children.length) return element("li", {}, button);
    const list = element("ul", {}, ...node.children.map((child) => item(child, depth + 1)));
    return element("li", {}, element("details", { open: depth < (modules.length < 60 ? 9 : 1) }, element("summary", {}, button), list));
  };
  $("tree").replaceChildren(element("ul", { style: "padding:0" }, ...top.map((node) => item(node, 0))));
}

function goToLayer(name) {
  go({ layer: name });
  $("modules-section").scrollIntoView({ behavior: "smooth" });
}

const BANDS = [["min", "max", 0.15], ["p05", "p95", 0.2], ["p25", "p75", 0.35]];

const showLayer = latestOnly(async () => {
  const { modules, incidents } = view.summary, known = (name) => modules.some(([other]) => other === name);
  const name = [view.layer, ...incidents.map((one) => one.layer), modules.find((one) => one[2])?.[0]].find(known);
  if (name == null || !view.summary.figures.length) return;
  const [found] = await Promise.all([source().layer(name), library()]);
  return () => {
    const curves = new Map(found);
    for (const button of $("tree").querySelectorAll("button")) {
      button.ariaCurrent = button.value === name ? "true" : null;
      if (button.value !== name || $("tree").shown === name) continue;
      for (let above = button.closest("details"); above; above = above.parentElement.closest("details")) above.open = true;
    }
    $("tree").shown = name;
    const keep = markFilter(), tone = colour("line"), charts = [];
    for (const kind of [...curves.keys()].filter((series) => series.endsWith(".p50")).map((series) => series.slice(0, -4))) {
      const take = (statistic) => {
        const piece = curves.get(`${kind}.${statistic}`)?.[0];
        curves.delete(`${kind}.${statistic}`);
        return piece;
      };
      const traces = BANDS.flatMap(([low, high, opacity]) => {
        const [from, to] = [take(low), take(high)];
        if (!from || !to) return [];
        const tops = new Map(Array.from(to.x, (step, at) => [step, to.y[at]]));
        const x = Array.from(from.x).flatMap((step) => [step, step, step]);
        const y = Array.from(from.x).flatMap((step, at) => [from.y[at], tops.get(step), NaN]); // a bar for each sample
        return [line({ x, y }, tone, { mode: "lines", opacity, line: { color: tone, width: 4 } }, keep)];
      });
      charts.push({ title: `${titled(kind)}: median, 50%, 90% and all values`, traces: [...traces, dots(take("p50"), tone, keep)] });
    }
    const plain = (series) => !series.includes(".");
    const rest = [...curves].map(([series, pieces]) =>
      ({ series, title: titled(series), traces: pieces.map((piece) => dots(piece, tone, keep)) }));
    charts.unshift(...rest.filter(({ series }) => plain(series)));
    charts.push(...rest.filter(({ series }) => !plain(series)));
    const isBlock = modules.some(([other]) => other !== name && isWithin(other, name));
    if (!$("layer").firstChild) $("layer").append(element("h2"), element("div", { className: "grid" }));
    $("layer").firstChild.textContent = !charts.length ? `${named(name)} has no figures.` : isBlock ? `${named(name)}: its layers together` : named(name);
    smallCharts($("layer").lastChild, charts);
  };
});

const showMovers = latestOnly(async () => {
  const { layers } = await source().movers();
  return () => {
    const change = ({ first, last }) => (last == null ? Infinity : first ? last / first - 1 : 0);
    const most = layers.sort((a, b) => Math.abs(change(b)) - Math.abs(change(a)) || 0).slice(0, 10);
    const percent = (share) => (Number.isFinite(share) ? `${share < 0 ? "" : "+"}${figure(100 * share)}%` : "not finite");
    $("movers-section").hidden = !layers.length;
    $("movers").replaceChildren(table(
      ["Layer", "Change in weight norm", "First", "Last", "Median update, as a share of the weights"],
      most.map((one) => [element("button", { onclick: () => goToLayer(one.layer) }, named(one.layer)),
        percent(change(one)), figure(one.first), figure(one.last), figure(one.update)]),
    ));
  };
});
