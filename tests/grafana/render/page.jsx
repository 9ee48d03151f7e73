// Draws the dashboard at /d/UID, with the variables and the time range of its address.
import "./boot.js";
import "./panels.jsx";
import { EventBusSrv, ThemeContext, createTheme, patchArrayVectorProrotypeMethods } from "@grafana/data";
import { config, setAppEvents } from "@grafana/runtime";
import * as scenes from "@grafana/scenes";
import { GlobalStyles } from "@grafana/ui";
import React from "react";
import { createRoot } from "react-dom/client";
import { BrowserRouter } from "react-router-dom";
import { connect } from "./backend.js";

const address = new URLSearchParams(location.search);

function variable({ type, name, label, query, multi, includeAll, allValue, current, datasource }) {
  if (type === "datasource") return new scenes.DataSourceVariable({ name, label, pluginId: query });
  const value = address.get(`var-${name}`) ?? current?.value ?? "";
  return new scenes.QueryVariable({ name, label, query, datasource, isMulti: multi, includeAll, allValue, value, text: value });
}

function item({ gridPos: { x, y, w, h }, type, title, options, fieldConfig, datasource, targets, maxDataPoints, transformations = [] }) {
  const queries = new scenes.SceneQueryRunner({ datasource, queries: targets, maxDataPoints, minInterval: "1s" });
  const body = new scenes.VizPanel({ pluginId: type, title, options, fieldConfig, $data: new scenes.SceneDataTransformer({ $data: queries, transformations }) });
  return new scenes.SceneGridItem({ x, y, width: w, height: h, body });
}

async function draw() {
  const board = await (await fetch(`/dashboards/${location.pathname.split("/").pop()}.json`)).json();
  const time = (end) => (address.has(end) ? new Date(+address.get(end)).toISOString() : board.time[end]);
  config.theme2 = createTheme({ colors: { mode: "dark" } });
  setAppEvents(new EventBusSrv());
  patchArrayVectorProrotypeMethods();
  connect(() => scene);
  const scene = new scenes.EmbeddedScene({
    $timeRange: new scenes.SceneTimeRange({ from: time("from"), to: time("to"), timeZone: "utc" }),
    $variables: new scenes.SceneVariableSet({ variables: board.templating.list.map(variable) }),
    controls: [new scenes.VariableValueSelectors({})],
    body: new scenes.SceneGridLayout({ isLazy: false, children: board.panels.filter((one) => one.type !== "row").map(item) }),
  });
  createRoot(document.getElementById("root")).render(
    <BrowserRouter>
      <ThemeContext.Provider value={config.theme2}>
        <GlobalStyles />
        <scene.Component model={scene} />
      </ThemeContext.Provider>
    </BrowserRouter>);
}

draw();
