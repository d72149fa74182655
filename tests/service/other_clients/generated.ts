// The README's request, through the types that openapi-typescript makes of openapi.json.
import createClient from "openapi-fetch";
import type { paths } from "./schema.js";

export async function losses(baseUrl: string) {
  const client = createClient<paths>({ baseUrl });
  const body = { inputs: { input: [[0, 50], [0, -150]], target: [0, 1] }, grad: ["input"] };
  const typed = await client.POST("/v1/losses/cross_entropy", { body });
  const byName = await client.POST("/v1/losses/{name}", { params: { path: { name: "cross_entropy" } }, body });
  return [typed, byName].map(({ data }) => {
    if (data === undefined || typeof data === "string") throw new Error("no JSON reply");
    return [data.outputs.loss.data[0], data.grads.input.data];
  });
}
