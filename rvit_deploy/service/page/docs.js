// A form's fields would start with made-up values, such as "string", and send them.
const EmptyFields = () => ({
  afterLoad({ fn }) {
    const sample = fn.getSampleSchema;
    this.fn.getSampleSchema = (schema, type, ...more) => (type === false ? "" : sample(schema, type, ...more));
  },
});

const settings = { deepLinking: true, tryItOutEnabled: true, validatorUrl: null, plugins: [EmptyFields] };
SwaggerUIBundle({ url: "openapi.json", dom_id: "#routes", ...settings });
