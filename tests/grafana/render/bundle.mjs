// node bundle.mjs NODE_MODULES OUTPUT: the page's script, with Grafana's libraries. It is never shipped.
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

const [modules, outfile] = process.argv.slice(2);
const scrollbars = join(modules, "react-custom-scrollbars-2/lib/index.js");

// Three imports that Grafana's own bundler resolves otherwise.
const imports = {
  name: "imports",
  setup(build) {
    build.onResolve({ filter: /^@grafana\/schema\/dist\/.*\.gen$/ }, ({ path }) => ({ path: join(modules, `${path}.js`) }));
    build.onResolve({ filter: /^react-router-dom$/ }, ({ importer, kind, pluginData }) =>
      importer.includes("react-router-dom-v5-compat") && !pluginData
        ? build.resolve("react-router-dom", { kind, resolveDir: join(modules, "@grafana/ui"), pluginData: true })
        : undefined);
    build.onResolve({ filter: /^react-custom-scrollbars-2$/ }, () => ({ path: "scrollbars", namespace: "shim" }));
    build.onLoad({ filter: /./, namespace: "shim" }, () => ({
      contents: `export { Scrollbars as default, Scrollbars } from ${JSON.stringify(scrollbars)};`,
      resolveDir: modules,
    }));
  },
};

await createRequire(join(modules, "any.js"))("esbuild").build({
  entryPoints: [join(dirname(fileURLToPath(import.meta.url)), "page.jsx")],
  nodePaths: [modules],
  outfile,
  bundle: true,
  loader: { ".ttf": "dataurl" },
  define: { global: "window", "process.env.NODE_ENV": '"production"' },
  plugins: [imports],
  logLevel: "error",
});
