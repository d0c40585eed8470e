//! Writes the schemas of the config files into the chart's, so that Helm refuses a wrong value.

use std::{env, fs};

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Map, Value, json};

use crate::{
    devices::nvidia::config::NvidiaConfig,
    master::config::MasterConfig,
    worker::{config::WorkerConfig, topology::TopologyConfig},
};

const FILE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/deploy/helm/nodemark/values.schema.json"
);
/// The generated definitions begin here, and end the file.
const FIRST: &str = "    \"masterConfig\": ";

fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|it| it.inline_subschemas = true);
    reduce(
        settings
            .into_generator()
            .into_root_schema_for::<T>()
            .as_value(),
    )
}

/// Keeps the types and choices of `schema`, and takes all that a config's reader does: `null` for the
/// default, any scalar for a string, and unknown keys.
fn reduce(schema: &Value) -> Value {
    let mut reduced = Map::new();
    let as_list = |value: &Value| {
        value
            .as_array()
            .cloned()
            .unwrap_or_else(|| vec![value.clone()])
    };
    for (key, value) in schema.as_object().into_iter().flatten() {
        let value = match key.as_str() {
            "type" => {
                let mut types = as_list(value);
                if types.contains(&json!("string")) {
                    types.retain(|it| it != "integer" && it != "number" && it != "boolean");
                    types.extend([json!("number"), json!("boolean")]);
                }
                types.retain(|it| it != "null");
                types.into_iter().chain([json!("null")]).collect()
            }
            "enum" => {
                let choices = as_list(value).into_iter().filter(|it| !it.is_null());
                let with_number = |it: Value| {
                    [
                        it.as_str()
                            .and_then(|it| it.parse::<u32>().ok())
                            .map(Value::from),
                        Some(it),
                    ]
                };
                choices
                    .flat_map(with_number)
                    .flatten()
                    .chain([Value::Null])
                    .collect()
            }
            "properties" => value
                .as_object()
                .into_iter()
                .flatten()
                .map(|(name, it)| (name.clone(), reduce(it)))
                .collect(),
            "items" | "additionalProperties" => reduce(value),
            "anyOf" => as_list(value).iter().map(reduce).collect(),
            _ => continue,
        };
        reduced.insert(key.clone(), value);
    }
    reduced.into()
}

#[test]
fn the_chart_has_the_reference_schema_of_each_config() {
    let definitions = [
        ("masterConfig", schema_of::<MasterConfig>()),
        ("workerConfig", schema_of::<WorkerConfig>()),
        ("topologyConfig", schema_of::<TopologyConfig>()),
        ("nvidiaConfig", schema_of::<NvidiaConfig>()),
    ];
    let lines = definitions.map(|(name, schema)| format!("    \"{name}\": {schema}"));
    let found = fs::read_to_string(FILE).unwrap();
    let expected = format!(
        "{}{}\n  }}\n}}\n",
        &found[..found.find(FIRST).unwrap()],
        lines.join(",\n")
    );
    if env::var_os("NODEMARK_REWRITE_DOCS").is_some() {
        fs::write(FILE, expected).unwrap();
    } else {
        assert!(
            expected == found,
            "run `NODEMARK_REWRITE_DOCS=1 scripts/test --lib reference`"
        );
    }
}
