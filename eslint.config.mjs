import js from "@eslint/js";
import globals from "globals";

const HTML_PROPERTIES = ["innerHTML", "outerHTML", "insertAdjacentHTML"];

export default [
  { ignores: [".venv", "build", "dist", "site", "work"] },
  js.configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: {
      eqeqeq: "error",
      "no-var": "error",
      "prefer-const": "error",
      "no-eval": "error",
      "no-unused-vars": ["error", { argsIgnorePattern: "^_" }],
      "no-restricted-properties": [
        "error",
        ...HTML_PROPERTIES.map((property) => ({
          property,
          message: "A schedule's name or an error must stay text: use textContent.",
        })),
      ],
    },
  },
];
