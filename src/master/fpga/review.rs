//! Answers one `AdmissionReview`, without any I/O.
//!
//! It does not use `kube`'s admission types, which would hold the whole object as a tree and
//! serialize the patch as a list of numbers.

use data_encoding::BASE64;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    mappings::Mappings,
    rewrite::{Pod, rewrite},
};
use crate::text::{escape, shorten};

const API_VERSION: &str = "admission.k8s.io/v1";

#[derive(Deserialize)]
struct AdmissionReview<T> {
    request: T,
}

/// The fields of a request other than its object. They are parsed first, so that a request with a
/// bad object can still be answered.
#[derive(Deserialize)]
struct RequestInfo {
    uid: String,
    kind: GroupVersionKind,
    operation: String,
    #[serde(default)]
    namespace: String,
}

#[derive(Deserialize)]
struct GroupVersionKind {
    #[serde(default)]
    group: String,
    version: String,
    kind: String,
}

/// The object of a request, once it is known to be a Pod.
#[derive(Deserialize)]
struct PodRequest {
    object: Pod,
}

/// Returns the `AdmissionReview` to reply with, or an error if `body` is not a review at all.
pub fn respond(body: &[u8], mappings: &Mappings) -> Result<Value, String> {
    let info =
        request::<RequestInfo>(body).map_err(|cause| format!("not an AdmissionReview: {cause}"))?;
    let mut response = match patch(&info, body, mappings) {
        Ok(None) => json!({"allowed": true}),
        Ok(Some(patch)) => json!({"allowed": true, "patchType": "JSONPatch", "patch": patch}),
        Err(message) => json!({"allowed": false, "status": {"message": message}}),
    };
    response["uid"] = info.uid.into();
    Ok(json!({"apiVersion": API_VERSION, "kind": "AdmissionReview", "response": response}))
}

/// Returns the JSON patch for the pod in base64, `None` if it needs no change, or why it is denied.
fn patch(info: &RequestInfo, body: &[u8], mappings: &Mappings) -> Result<Option<String>, String> {
    let GroupVersionKind {
        group,
        version,
        kind,
    } = &info.kind;
    if [group, version, kind] != ["", "v1", "Pod"] {
        return Err("the FPGA webhook takes only v1 Pods; check its rules".into());
    }
    // The resources and variables of a pod that exists cannot change.
    if info.operation != "CREATE" {
        return Ok(None);
    }
    let pod = request::<PodRequest>(body).map_err(|cause| format!("not a v1 Pod: {cause}"))?;
    let operations = mappings
        .with(&info.namespace, |aliases| rewrite(&pod.object, aliases))
        .map_err(|denial| denial.to_string())?;
    if operations.is_empty() {
        return Ok(None);
    }
    let patch = json_patch::Patch(operations).to_string();
    Ok(Some(BASE64.encode(patch.as_bytes())))
}

fn request<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, String> {
    match serde_json::from_slice::<AdmissionReview<T>>(body) {
        Ok(review) => Ok(review.request),
        Err(error) => Err(escape(&shorten(&error.to_string(), 256))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn response_to(kind: &str, operation: &str, object: &Value) -> Value {
        let kind = json!({"group": "", "version": "v1", "kind": kind});
        let request = json!({"uid": "u", "kind": kind, "operation": operation, "object": object});
        let review = json!({"request": request}).to_string();
        respond(review.as_bytes(), &Mappings::default()).unwrap()["response"].take()
    }

    #[test]
    fn anything_but_a_pod_is_denied_and_only_new_pods_are_checked() {
        let limits = json!({"limits": {"fpga.intel.com/a": "1"}});
        let pod = json!({"spec": {"containers": [{"name": "c", "resources": limits}]}});
        for (kind, object, words) in [
            ("Pod", &pod, "no such resource"),
            ("Service", &pod, "only v1 Pods"),
            ("Pod", &Value::Null, "not a v1 Pod"),
            ("Pod", &json!({"spec": {"containers": 1}}), "not a v1 Pod"),
        ] {
            let response = response_to(kind, "CREATE", object);
            let message = response["status"]["message"].as_str().unwrap();
            assert!(message.contains(words), "{message}");
            assert!(response["allowed"] == false && response["uid"] == "u");
        }
        let allowed = json!({"allowed": true, "uid": "u"});
        assert_eq!(response_to("Pod", "UPDATE", &pod), allowed);
    }

    #[test]
    fn a_body_that_is_not_a_review_is_an_error() {
        let deep = format!(r#"{{"request":{{"object":{}"#, "[".repeat(1 << 20));
        for body in ["", "{}", "null", r#"{"request":{"uid":1}}"#, &deep] {
            let refusal = respond(body.as_bytes(), &Mappings::default()).unwrap_err();
            assert!(refusal.starts_with("not an AdmissionReview"), "{refusal}");
        }
    }
}
