//! For the tests that keep `deploy/crds` in step with the types.

use std::{env, fs, path::Path};

use serde::Serialize;
use serde_json::{Value, json};

/// Removes `keys`, at any depth.
fn strip(value: &mut Value, keys: &[&str]) {
    match value {
        Value::Object(map) => {
            map.retain(|key, _| !keys.contains(&key.as_str()));
            map.values_mut().for_each(|value| strip(value, keys));
        }
        Value::Array(list) => list.iter_mut().for_each(|value| strip(value, keys)),
        _ => {}
    }
}

/// A derived CRD, as it is to be shipped.
pub fn tidy(crd: impl Serialize) -> Value {
    let mut crd = serde_json::to_value(crd).unwrap();
    // With these the API server would store fields that the user never wrote, and nulls.
    strip(&mut crd, &["default", "nullable"]);
    strip(
        &mut crd,
        &["title", "categories", "additionalPrinterColumns"],
    );
    for (parent, key) in [
        ("/spec/names", "shortNames"),
        ("/spec/versions/0", "subresources"),
    ] {
        let parent = crd.pointer_mut(parent).unwrap().as_object_mut().unwrap();
        parent.retain(|name, value| name != key || ![json!([]), json!({})].contains(value));
    }
    crd
}

/// With `NODEMARK_UPDATE_CRDS`, it writes the files first.
pub fn assert_not_stale(module: &str, crds: &[Value]) {
    for crd in crds {
        let plural = crd["spec"]["names"]["plural"].as_str().unwrap();
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("deploy/crds/{plural}.yaml"));
        let command = format!("NODEMARK_UPDATE_CRDS=1 cargo test --lib api::{module}");
        if env::var_os("NODEMARK_UPDATE_CRDS").is_some() {
            let yaml = serde_saphyr::to_string(crd).unwrap();
            let header = format!("# Generated from src/api/{module} by: {command}");
            fs::write(&path, format!("{header}\n{yaml}")).unwrap();
        }
        let saved: Value = serde_saphyr::from_str(&fs::read_to_string(&path).unwrap()).unwrap();
        assert!(saved == *crd, "{} is stale; run: {command}", path.display());
    }
}

/// `crds` accept and keep exactly what those in this file of `NODEMARK_CASES` do.
pub fn assert_like_those_in(file: &str, crds: &[Value]) {
    let cases = env::var_os("NODEMARK_CASES").expect("NODEMARK_CASES is not set");
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(cases).join(file);
    let theirs: Vec<Value> =
        serde_saphyr::from_multiple(&fs::read_to_string(path).unwrap()).unwrap();
    assert_eq!(theirs.len(), crds.len());
    for (mut ours, mut theirs) in crds.iter().cloned().zip(theirs) {
        for crd in [&mut ours, &mut theirs] {
            // The API server fills in the list kind, and knows the three fields of every object.
            strip(crd, &["description", "listKind"]);
            let root = crd.pointer_mut("/spec/versions/0/schema/openAPIV3Schema/properties");
            let root = root.unwrap().as_object_mut().unwrap();
            root.retain(|name, _| !["apiVersion", "kind", "metadata"].contains(&name.as_str()));
        }
        assert_eq!(ours["metadata"]["name"], theirs["metadata"]["name"]);
        assert_eq!(ours["spec"], theirs["spec"]);
    }
}
