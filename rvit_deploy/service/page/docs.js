SwaggerUIBundle({ url: "openapi.json", dom_id: "#routes", deepLinking: true, tryItOutEnabled: true, validatorUrl: null });
