//! What the chart's NetworkPolicies let through, and how its FlowSchemas rank the master's requests.

use std::collections::BTreeSet;

use kube::{Client, config::Kubeconfig};
use serde_json::{Value, json};

use super::{CUSTOMIZED, EVERYTHING, items, render};
use crate::support::{Cluster, LEASE, STATE, until_equal};

/// What the policies allow a component's pods in one direction, each as `PORT/PROTOCOL PEER`. This is
/// all that they may do in a namespace that denies the rest.
fn allowed(objects: &[Value], component: &str, direction: &str) -> BTreeSet<String> {
    const COMPONENT: &str = "/podSelector/matchLabels/app.kubernetes.io~1component";
    let applies = |spec: &&Value| {
        spec.pointer(COMPONENT).is_none_or(|it| it == component)
            && items(&spec["policyTypes"]).any(|it| it == direction)
    };
    let policies = objects.iter().filter(|it| it["kind"] == "NetworkPolicy");
    let rules = (policies.map(|it| &it["spec"]).filter(applies))
        .flat_map(|spec| items(&spec[direction.to_lowercase()]));
    let mut found = BTreeSet::new();
    for rule in rules {
        let peer = rule.get("to").or(rule.get("from")).map_or("any", |peers| {
            let name = peers[0]
                .pointer(COMPONENT)
                .or(peers[0].pointer("/ipBlock/cidr"));
            name.and_then(Value::as_str).unwrap_or("other")
        });
        for port in items(&rule["ports"]) {
            let protocol = port["protocol"].as_str().unwrap();
            found.insert(format!("{}/{protocol} {peer}", port["port"]));
        }
    }
    found
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn the_network_policies_open_what_each_pod_needs_and_no_more() {
    let dns = "53/UDP any, 53/TCP any";
    let api = format!("{dns}, 443/TCP any, 6443/TCP any, 8443/TCP any, 16443/TCP any");
    let own_api = format!("{dns}, 3128/TCP any, 2040/TCP 192.0.2.1/32");
    let nodes = "198.51.100.0/24";
    let on_pod_network = [
        ("master", "Egress", api.clone()),
        ("prune", "Egress", api),
        (
            "worker",
            "Egress",
            format!("{dns}, 8443/TCP master, 10250/TCP any"),
        ),
        (
            "master",
            "Ingress",
            "8443/TCP worker, 9443/TCP any, 8080/TCP other".into(),
        ),
    ];
    let on_host_network = [
        ("master", "Egress", own_api.clone()),
        ("prune", "Egress", own_api),
        (
            "worker",
            "Egress",
            format!("{dns}, 3128/TCP any, 7443/TCP {nodes}, 10250/TCP {nodes}"),
        ),
        (
            "master",
            "Ingress",
            format!("7443/TCP {nodes}, 19443/TCP any, 18080/TCP other, 18081/TCP other"),
        ),
    ];
    for (values, cases) in [
        (&[EVERYTHING][..], on_pod_network),
        (&[EVERYTHING, CUSTOMIZED], on_host_network),
    ] {
        let objects = render(values).await;
        for (component, direction, expected) in cases {
            let expected = expected.split(", ").map(Into::into).collect();
            let found = allowed(&objects, component, direction);
            assert_eq!(found, expected, "{component} {direction}");
        }
    }
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn the_flow_schemas_keep_the_lease_and_a_pause_apart_from_writes_to_nodes() {
    let cluster = Cluster::acquire().await;
    let kubeconfig = Kubeconfig::read_from(cluster.kubeconfig_of("nodemark-master").await);
    let master = Client::try_from(kubeconfig.unwrap()).unwrap();
    let levels = "/apis/flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations";
    // The API server ranks a request before it reads the body, and names the level in its answer.
    let levels_of_requests = async || {
        let (levels, mut names) = (cluster.get(levels).await, Vec::new());
        for (method, path) in [
            ("PUT", LEASE),
            ("PATCH", STATE),
            ("POST", "/apis/authentication.k8s.io/v1/tokenreviews"),
            ("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews"),
            ("PATCH", "/api/v1/nodes/n0"),
        ] {
            let request = http::Request::builder().method(method).uri(path);
            let answer = master.send(request.body(Vec::new().into()).unwrap()).await;
            let uid = answer.unwrap().headers()["x-kubernetes-pf-prioritylevel-uid"].clone();
            let mut all = items(&levels["items"]);
            let level = all.find(|it| it["metadata"]["uid"] == uid.to_str().unwrap());
            names.push(level.map_or(Value::Null, |it| it["metadata"]["name"].clone()));
        }
        Value::from(names)
    };
    let (low, high) = ("workload-low", "workload-high");
    until_equal(
        "all share a level",
        &json!([low, low, low, low, low]),
        &levels_of_requests,
    )
    .await;

    let only = "--show-only=templates/flow-schema.yaml";
    let schemas = render(&["--set=flowSchema.enabled=true", only]).await;
    let list = json!({"apiVersion": "v1", "kind": "List", "items": schemas});
    let file = cluster.file("schemas.json", &list.to_string());
    cluster.kubectl(&["create", "-f", &file]).await;
    let expected = json!(["leader-election", high, high, high, low]);
    until_equal("each has its level", &expected, &levels_of_requests).await;
    cluster.kubectl(&["delete", "-f", &file]).await;
}
