const getValue = (id) => document.getElementById(id)?.value;
const formatSeconds = (start) => `${((performance.now() - start) / 1000).toFixed(2)} s`;

async function* readEvents(route, body) {
  const response = await fetch(route, {
    method: "POST",
    headers: { "Content-Type": "application/json", Authorization: `Bearer ${getValue("key") ?? ""}` },
    body: JSON.stringify({ ...body, stream: true }),
  });
  if (!response.ok) throw new Error((await response.json()).error.message);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = "", part; !(part = await reader.read()).done; ) {
    const blocks = (buffer + part.value).split("\n\n");
    buffer = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection was lost before the reply was finished.");
}

// Each mode yields updates with any of: delta, finish, and the texts of the fields prompt, reply and document.
const MODES = {
  async *summarize(model, text) {
    for await (const event of readEvents("summarize", { model, text, query: getValue("query") })) {
      if ("delta" in event) {
        yield event;
        continue;
      }
      const { document_tokens: count, tokens_saved: saved } = event;
      const savings = saved ? ` (${((100 * saved) / (count + saved)).toFixed(1)}% saved)` : "";
      yield { finish: event.finish, prompt: event.prompt_tokens, reply: event.summary_tokens, document: count + savings };
    }
  },
  async *chat(model, content) {
    const body = { model, messages: [{ role: "user", content }], temperature: 0, max_tokens: 512 };
    for await (const event of readEvents("v1/chat/completions", { ...body, stream_options: { include_usage: true } })) {
      if (event.usage) yield { prompt: event.usage.prompt_tokens, reply: event.usage.completion_tokens };
      else yield { delta: event.choices[0].delta.content, finish: event.choices[0].finish_reason };
    }
  },
};

async function fillPanel(panel, updates) {
  const getField = (name) => panel.querySelector(`[data-field="${name}"]`);
  const start = performance.now();
  try {
    for await (const { delta, finish, ...counts } of updates) {
      getField("first-token").textContent ||= formatSeconds(start);
      getField("text").append(delta ?? "");
      if (finish && finish !== "stop") getField("note").textContent = "The reply was cut at the length limit.";
      for (const [name, value] of Object.entries(counts)) getField(name).textContent = value;
    }
    getField("total").textContent = formatSeconds(start);
  } catch (error) {
    getField("error").textContent = error.message;
  }
}

const form = document.querySelector("form");
form.addEventListener("submit", async (submission) => {
  submission.preventDefault();
  const [button, generate, text] = [form.querySelector("button"), MODES[form.elements.mode.value], getValue("text")];
  for (const field of document.querySelectorAll("[data-field]")) field.textContent = "";
  button.disabled = true;
  // One model at a time, so that neither slows the other.
  for (const panel of document.querySelectorAll("[data-model]")) await fillPanel(panel, generate(panel.dataset.model, text));
  button.disabled = false;
});
