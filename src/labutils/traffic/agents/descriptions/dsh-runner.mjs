// A plugin for deepseek-harness, whose own headless runner takes one message and cannot resume.
import { pathToFileURL } from "node:url";

export const name = "lab-runner";
export const inject = ["agentDefaultModel", "agents", "sessions", "planMode"];

async function converse(ctx, { modules, messages, effort }) {
  const load = (part) => import(pathToFileURL(`${modules}/@deepseek-ai/${part}/lib/index.js`));
  const { installModelSelection } = await load("dsh-agent");
  const { createUserMessage } = await load("dsh-llm");
  await ctx.get("loader").await();

  const { provider, model } = ctx.agentDefaultModel.currentSelection();
  const current = { provider, model, reasoningEffort: effort };
  const options = { agentOptions: { provider, model }, setup: (scope) => void installModelSelection(scope, { current }) };
  const { agent } = process.env.LAB_RESUME
    ? await ctx.agents.resume({ resumeSessionId: "session-lab", ...options })
    : await ctx.agents.create({ sessionId: "session-lab", meta: { cwd: process.cwd() }, ...options });
  await agent.whenIdle();
  if (process.env.LAB_MODE) ctx.planMode.set(agent, process.env.LAB_MODE === "plan");

  for (const text of messages) {
    agent.followup(createUserMessage({ content: [{ type: "text", text }], source: { kind: "user" } }));
    await agent.whenIdle();
    const { reason } = agent.session.events.findLast((event) => event.type === "turn/end").data;
    if (reason.kind !== "completed") throw new Error(JSON.stringify(reason));
  }
  await ctx.sessions.flush(agent.session);
}

export function apply(ctx, config) {
  const exit = ctx.get("appExit");
  converse(ctx, config).then(
    () => exit(0),
    (error) => (console.error(error.message), exit(1)),
  );
}
