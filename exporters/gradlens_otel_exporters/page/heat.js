// Heat maps.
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
  await plot(target, traces, layoutOf(height, {
    xaxis: { ...stepAxis(range), showgrid: false }, shapes, hovermode: "closest",
    margin: { l: leftMargin(layers), r: narrow() ? 12 : 84, t: 8, b: 26, autoexpand: false },
    yaxis: axis({
      autorange: "reversed", fixedrange: true, showgrid: false, tickvals: ticks, ticktext: ticks.map((at) => short(named(layers[firsts[at]]))),
    }),
  }));
  caption.textContent = `${onPaper() ? "" : `${byTouch() ? "Tap" : "Point at"} a cell for its value. `}${anyBad ? "Magenta is NaN or infinity." : ""}`;
  listen(target, "plotly_hover", ({ points: [{ pointIndex: [row, column] }] }) => {
    const layer = shown[row][column];
    caption.textContent = `${named(layers[layer])}, step ${whole(steps[column])}: ${figure(rows[layer][column])}`;
  });
  listen(target, "plotly_click", ({ points: [{ pointIndex: [row, column] }] }) => onLayer?.(layers[shown[row][column]]));
  return target;
}
