// Prints what deepseek-harness's session log books for each request, and what its own display code makes of that log.
import { globSync, readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { runInNewContext } from "node:vm";

const [modules, sessions] = process.argv.slice(2);
const [log] = globSync(`${sessions}/**/session.jsonl`);
const events = readFileSync(log, "utf8").trim().split("\n").map((line) => JSON.parse(line));
const steps = events
  .filter((event) => event.type === "assistant/message")
  .map(({ data: { usage } }) => ({ uncached: usage.inputTokens, cached: usage.cacheReadTokens ?? 0 }));

async function footer() {
  const meter = await import(pathToFileURL(`${modules}/@deepseek-ai/dsh-token-meter/lib/types/usage-projection.js`));
  const { init, apply, view } = meter.tokenUsageProjectionDefinition;
  const tokenUsage = view(events.reduce((state, event) => apply(state, event), init()));

  // The browser bundle keeps the component private and needs React, so it gets one more export and inert imports.
  const source = readFileSync(`${modules}/@deepseek-ai/dsh-client-ui-conversation/lib/client.js`, "utf8");
  const inert = new Proxy(function () {}, { get: (_, key) => (key === "prototype" ? {} : inert), apply: () => inert });
  const hooks = { memo: (component) => component, useMemo: (compute) => compute(), useState: (value) => [value] };
  const element = (_, props) => props;
  const react = new Proxy({ ...hooks, jsx: element, jsxs: element }, { get: (own, key) => own[key] ?? inert });
  let bundle;
  const load = ({ factory }) => (bundle = factory((name) => (name.startsWith("react") ? react : inert)));
  runInNewContext(source.replace(/return module\.exports;(?![^]*return module\.exports;)/, "return { StatsLine, en };"), {
    window: { __ModuleLoader__: { load } },
  });

  const { label } = bundle.StatsLine({
    useSession: () => [],
    useProjection: (key) => ({ tokenUsage })[key],
    t: (key, values) => bundle.en[key].replace(/\{(\w+)\}/g, (_, name) => values[name]),
  });
  return {
    footer: label.split(" | ").filter((part) => /cache/i.test(part)).join(" | "),
    footer_source: `Its installed usage fold and web footer (StatsLine), executed on its session log, gave: ${label}`,
  };
}

const shown = await footer().catch((error) => ({ footer: null, footer_source: `Its display code failed: ${error.name}` }));
console.log(JSON.stringify({ steps, ...shown }));
