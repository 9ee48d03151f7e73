// Checks dashboards against Grafana's own npm packages: node typecheck.cjs NODE_MODULES WORK_FOLDER FILE...
// It prints one line for each fault.
const fs = require("fs");
const path = require("path");

const [modules, work, ...files] = process.argv.slice(2);
const load = require("module").createRequire(path.join(modules, "any.js"));
const ts = load("typescript");

// @grafana/data expects a browser.
const { window } = new (load("jsdom").JSDOM)("", { url: "http://localhost/" });
for (const name of Object.getOwnPropertyNames(window)) {
  if (!(name in globalThis)) globalThis[name] = window[name];
}
const data = load("@grafana/data");
const units = new Set(data.getValueFormats().flatMap((group) => group.submenu.map((unit) => unit.value)));
const transformations = new Set(Object.values(data.DataTransformerID));

const types = path.join(modules, "@grafana/schema/dist/types");
const header = `
import type * as schema from "${types}/index";
// JSON has strings where the schema has enums, and Grafana fills in what is left out.
type Json<T> = 0 extends 1 & T ? any : unknown extends T ? any : T extends string ? \`\${T}\`
  : T extends (infer Item)[] ? Json<Item>[] : T extends object ? { [Key in keyof T]?: Json<T[Key]> } : T;
type PrometheusAnnotation = { expr: string; step: string; titleFormat: string; textFormat: string; useValueForTime: boolean };
`;
const CUSTOM = { timeseries: "schema.GraphFieldConfig", table: "schema.TableFieldOptions" };

const checks = [];
const check = (where, type, value) => value && checks.push({ where, type, value });

for (const file of files) {
  const { panels, annotations, ...rest } = JSON.parse(fs.readFileSync(file, "utf8"));
  const name = path.basename(file);
  check(name, "schema.Dashboard", rest);
  check(name, "(schema.AnnotationQuery & PrometheusAnnotation)[]", annotations.list);
  for (const panel of panels) {
    const where = `${name}, ${panel.title}`;
    check(where, panel.type === "row" ? "schema.RowPanel" : "schema.Panel", panel);
    if (panel.type === "row") continue;
    const plugin = `import("${types}/raw/composable/${panel.type}/panelcfg/x/types.gen")`;
    check(where, `${plugin}.Options`, panel.options);
    if (panel.type === "text") continue;
    const { defaults, overrides } = panel.fieldConfig;
    check(where, CUSTOM[panel.type] ?? `${plugin}.FieldConfig`, defaults.custom);
    const overridden = overrides.flatMap((override) => override.properties);
    for (const { id, value } of overridden) {
      const custom = id.startsWith("custom.");
      check(where, custom ? CUSTOM[panel.type] : "schema.FieldConfig", { [id.replace("custom.", "")]: value });
    }
    for (const unit of [defaults.unit, ...overridden.filter(({ id }) => id === "unit").map(({ value }) => value)]) {
      if (!units.has(unit)) console.log(`${where}: there is no unit ${unit}`);
    }
    for (const { id } of panel.transformations ?? []) {
      if (!transformations.has(id)) console.log(`${where}: there is no transformation ${id}`);
    }
  }
}

const source = path.join(work, "dashboards.ts");
const lines = checks.map(({ type, value }, n) => `export const c${n}: Json<${type}> = ${JSON.stringify(value)};`);
fs.writeFileSync(source, lines.join("\n") + header);
const options = { strict: true, noEmit: true, skipLibCheck: true, types: [], target: ts.ScriptTarget.ES2022 };
const program = ts.createProgram([source], { ...options, moduleResolution: ts.ModuleResolutionKind.Node10 });
for (const fault of ts.getPreEmitDiagnostics(program)) {
  const line = fault.file?.getLineAndCharacterOfPosition(fault.start).line;
  console.log(`${checks[line]?.where}: ${ts.flattenDiagnosticMessageText(fault.messageText, " ")}`);
}
process.exit(0); // the stand-in browser keeps timers
