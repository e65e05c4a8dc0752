import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { files: ["tests/**/*.mjs"], languageOptions: { globals: globals.node } },
  { files: ["client/*.js"], languageOptions: { globals: globals["shared-node-browser"] } },
];
