// Grafana's panel plugins ship only in its server. These put its own components in their place.
import * as data from "@grafana/data";
import { setPluginImportUtils } from "@grafana/runtime";
import { BarGauge, BigValue, Table, TimeSeries, useTheme2 } from "@grafana/ui";
import React from "react";

const option = (id, more = {}) => ({
  id, path: id, name: id, editor: () => null, override: () => null, shouldApply: () => true, process: data.identityOverrideProcessor, ...more,
});
const THRESHOLDS = { mode: "absolute", steps: [{ value: -Infinity, color: "green" }, { value: 80, color: "red" }] };
const STANDARD = ["unit", "min", "max", "decimals", "displayName", "noValue", "links", "color", "mappings"];
const CUSTOM = { drawStyle: "line", lineWidth: 1, scaleDistribution: undefined, axisSoftMin: undefined, axisSoftMax: undefined };
const OF_TABLES = { cellOptions: { type: "auto" }, minWidth: 150, width: undefined };

data.standardFieldConfigEditorRegistry.setInit(() => [...STANDARD.map((id) => option(id)), option("thresholds", { defaultValue: THRESHOLDS })]);
data.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(data.standardTransformers))].map((one) => ({ id: one.id, name: one.name, transformation: one })));

function useValues({ data: { series }, fieldConfig, options, replaceVariables, timeZone }) {
  const theme = useTheme2();
  return data.getFieldDisplayValues({ data: series, fieldConfig, reduceOptions: options.reduceOptions, replaceVariables, theme, timeZone });
}

const Empty = ({ fieldConfig }) => <p style={{ textAlign: "center", opacity: 0.6 }}>{fieldConfig.defaults.noValue ?? "No data"}</p>;

function Graph(props) {
  const { data: { series, structureRev }, options, ...rest } = props;
  return series.length ? <TimeSeries {...rest} frames={series} structureRev={structureRev} legend={{ calcs: [], ...options.legend }} options={options} /> : <Empty {...props} />;
}

function Rows(props) {
  const [frame] = props.data.series;
  return frame?.length ? <Table data={frame} width={props.width} height={props.height} fieldConfig={props.fieldConfig} initialSortBy={props.options.sortBy} /> : <Empty {...props} />;
}

function Tile(props) {
  const [{ display }] = useValues(props), { colorMode, textMode } = props.options;
  return <BigValue value={display} width={props.width} height={props.height} theme={useTheme2()} colorMode={colorMode} textMode={textMode} graphMode="none" />;
}

function Bars(props) {
  const values = useValues(props), theme = useTheme2();
  if (!props.data.series.length) return <Empty {...props} />;
  const longest = (text) => values.map(text).reduce((one, other) => (other.length > one.length ? other : one));
  const alignmentFactors = { title: longest((one) => one.display.title), text: longest((one) => one.display.text) };
  return values.map((one, key) => (
    <BarGauge key={key} value={one.display} field={one.field} display={one.view.getFieldDisplayProcessor(one.colIndex)} theme={theme} width={props.width}
      height={props.height / values.length} orientation="horizontal" displayMode="basic" alignmentFactors={alignmentFactors} />));
}

// This one is ours, so it shows the query's data and nothing of Grafana's heat map.
function Cells(props) {
  const rows = props.data.series, all = rows.flatMap((row) => row.fields[1].values), { from, to } = props.timeRange;
  const low = props.options.color.min ?? Math.min(...all), span = (props.options.color.max ?? Math.max(...all)) - low || 1;
  const height = props.height / rows.length, x = (time) => 90 + ((time - from) / (to - from)) * (props.width - 90);
  if (!rows.length) return <Empty {...props} />;
  return (
    <svg width={props.width} height={props.height}>
      {rows.map(({ fields: [times, values] }, row) => (
        <g key={row} transform={`translate(0 ${row * height})`}>
          <text y={height / 2} fill="currentColor" fontSize="11">{values.config.displayNameFromDS}</text>
          {values.values.map((value, at) => (
            <rect key={at} x={x(times.values[at])} width={x(+from + times.config.interval) - 89} height={height} fill={`hsl(${270 - (210 * (value - low)) / span} 60% 45%)`} />))}
        </g>))}
    </svg>);
}

const plugins = {};
for (const [id, Panel, custom] of [["timeseries", Graph, CUSTOM], ["table", Rows, OF_TABLES], ["stat", Tile, {}], ["bargauge", Bars, {}], ["heatmap", Cells, {}]]) {
  plugins[id] = new data.PanelPlugin(Panel).useFieldConfig({
    standardOptions: id === "timeseries" ? { color: { defaultValue: { mode: "palette-classic" } } } : {},
    useCustomConfig: (builder) => Object.entries(custom).forEach(([path, defaultValue]) => builder.addCustomEditor(option(path, { defaultValue }))),
  });
  plugins[id].meta = { id, name: id, info: { version: "11.6.0", logos: {} } };
}
setPluginImportUtils({ importPanelPlugin: async (id) => plugins[id], getPanelPluginFromCache: (id) => plugins[id] });
