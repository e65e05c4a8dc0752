// Introspects the server at the given URL with graphql-js, checks the examples against its schema, and
// runs them. Prints the schema and each reply, as JSON.
import { readFileSync } from "node:fs";
import * as graphql from "graphql";

async function ask(query, operationName) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(process.argv[2], { method: "POST", headers, body: JSON.stringify({ query, operationName }) });
  const reply = await response.json();
  if (reply.errors) throw new Error(JSON.stringify(reply.errors));
  return reply;
}

const everything = { specifiedByUrl: true, directiveIsRepeatable: true, inputValueDeprecation: true };
const schema = graphql.buildClientSchema((await ask(graphql.getIntrospectionQuery(everything))).data);
graphql.assertValidSchema(schema);
const examples = readFileSync(new URL("examples.graphql", import.meta.url), "utf8");
const document = graphql.parse(examples);
const [fault] = graphql.validate(schema, document);
if (fault) throw fault;

const replies = { schema: graphql.printSchema(schema) };
for (const { name } of document.definitions) replies[name.value] = await ask(examples, name.value);
console.log(JSON.stringify(replies));
