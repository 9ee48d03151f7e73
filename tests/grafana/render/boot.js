// What Grafana's server writes into its page. The libraries read it as they load.
window.grafanaBootData = { settings: { datasources: {}, featureToggles: {} }, user: { timezone: "utc" }, navTree: [] };
window.process = { env: {} };
