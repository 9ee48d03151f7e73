// Plays Grafana's server, for one real Prometheus data source.
import { dataFrameToJSON, toDataFrame } from "@grafana/data";
import { PrometheusDatasource } from "@grafana/prometheus";
import { setBackendSrv, setDataSourceSrv, setRunRequest, setTemplateSrv } from "@grafana/runtime";
import { sceneGraph } from "@grafana/scenes";
import { from, map } from "rxjs";

export const state = (window.queries = { pending: 0, done: 0, errors: [] });
const SCRAPE_SECONDS = 1;

async function prometheus(path, parameters) {
  state.pending++;
  try {
    const response = await fetch(`/prometheus${path}?${new URLSearchParams(parameters)}`);
    const answer = await response.json();
    if (answer.error) state.errors.push(`${answer.error}: ${parameters.query}`);
    return answer;
  } finally {
    state.pending--;
    state.done++;
  }
}

async function frames(query, start, end) {
  const step = Math.max(SCRAPE_SECONDS, Math.round((query.intervalMs ?? 0) / 1000));
  const spans = { __range: Math.round(end - start), __interval: step, __rate_interval: Math.max(4 * SCRAPE_SECONDS, step + SCRAPE_SECONDS) };
  const expression = query.expr.replace(/\$(__\w+)/g, (_, name) => `${spans[name]}s`);
  const answer = query.instant
    ? await prometheus("/api/v1/query", { query: expression, time: end })
    : await prometheus("/api/v1/query_range", { query: expression, start: start - (start % step), end, step });
  if (answer.error) return { error: answer.error };
  const frame = ({ metric, value, values = [value] }) => {
    const legend = query.legendFormat?.replace(/{{(\w+)}}/g, (_, name) => metric[name] ?? "");
    return dataFrameToJSON(toDataFrame({
      refId: query.refId,
      meta: { type: query.instant ? "numeric-multi" : "timeseries-multi", custom: { resultType: answer.data.resultType } },
      fields: [
        { name: "Time", type: "time", config: { interval: 1000 * step }, values: values.map((one) => 1000 * one[0]) },
        { name: "Value", type: "number", labels: metric, config: { displayNameFromDS: legend || undefined }, values: values.map((one) => +one[1]) },
      ],
    }));
  };
  return { frames: answer.data.result.map(frame) };
}

async function answer({ url, data, params }) {
  if (!url.includes("/api/ds/query")) {
    const [path, search] = url.split("/resources")[1].split("?");
    return prometheus(path, { ...Object.fromEntries(new URLSearchParams(search)), ...params, ...data });
  }
  const each = data.queries.map(async (query) => [query.refId, await frames(query, data.from / 1000, data.to / 1000)]);
  return { results: Object.fromEntries(await Promise.all(each)) };
}

export function connect(scene) {
  const templates = {
    replace: (text, variables, format) => sceneGraph.interpolate(variables?.__sceneObject?.value ?? scene(), text, variables, format),
    getVariables: () => [],
    getAdhocFilters: () => [],
    containsTemplate: (text) => Boolean(text?.includes("$")),
    updateTimeRange() {},
  };
  setTemplateSrv(templates);
  setBackendSrv({ fetch: (request) => from(answer(request)).pipe(map((data) => ({ data, status: 200, ok: true, config: request }))) });
  const meta = { id: "prometheus", name: "Prometheus", info: { logos: {} } };
  const settings = { id: 1, uid: "prometheus", name: "Prometheus", type: "prometheus", access: "proxy", url: "", meta, jsonData: { timeInterval: `${SCRAPE_SECONDS}s` } };
  const source = new PrometheusDatasource(settings, templates);
  setDataSourceSrv({ get: async () => source, getInstanceSettings: () => settings, getList: () => [settings] });
  setRunRequest((_, request, query) => from(query ? query(request) : source.query(request)).pipe(
    map((response) => ({ state: response.errors?.length ? "Error" : "Done", series: response.data, errors: response.errors, request, timeRange: request.range }))));
}
