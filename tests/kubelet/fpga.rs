//! A pod that asks for an FPGA by an alias gets its device node. A fake sysfs tree stands in for
//! the card.

use serde_json::json;

use crate::{
    e2e::{Process, until},
    support::{Lab, NODE, chart::fpga_webhook},
};

const INTERFACE: &str = "69528db6eb31577a8c3668f9faa081f6";
const AFU: &str = "d8424dc4a4a3c413f89e433683f9040b";
const FUNCTION: &str = "fpga.intel.com/af-695.d84.aVKNtusxV3qMNmj5-qCB9thCTcSko8QT-J5DNoP5BAs";
const REGION: &str = "fpga.intel.com/region-69528db6eb31577a8c3668f9faa081f6";
const BOARD: &str = "sys/class/fpga_region/region0";

async fn add_mappings(lab: &Lab) {
    let function = |mode| json!({"interfaceId": INTERFACE, "afuId": AFU, "mode": mode});
    let items = [
        ("AcceleratorFunction", "ready", function("af")),
        ("AcceleratorFunction", "loaded", function("region")),
        ("FpgaRegion", "devel", json!({"interfaceId": INTERFACE})),
    ];
    let items = items.map(|(kind, name, spec)| {
        json!({"apiVersion": "fpga.intel.com/v2", "kind": kind, "metadata": {"name": name}, "spec": spec})
    });
    lab.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string())
        .await;
}

async fn set_mode(lab: &Lab, ending: &str) {
    let annotation = format!("fpga.intel.com/device-plugin-mode{ending}");
    (lab.kubectl(&["annotate", "--overwrite", "node", NODE, &annotation])).await;
}

#[tokio::test]
#[cfg_attr(any(no_chart, no_lab), ignore = "needs helm and a kubelet")]
async fn a_pod_that_asks_for_an_alias_gets_the_device_nodes_of_its_mode() {
    let lab = Lab::acquire().await;
    let compat_id = "dfl-fme.0/dfl-fme-region.0/fpga_region/region1/compat_id";
    lab.write(&format!("{BOARD}/{compat_id}"), INTERFACE);
    lab.write(&format!("{BOARD}/dfl-port.0/afu_id"), AFU);
    lab.add_device("dev/dfl-port.0");
    lab.add_device("dev/dfl-fme.0");
    add_mappings(&lab).await;
    lab.apply(&fpga_webhook(9443).await.to_string()).await;
    // Delete the Lease that an earlier test's killed master has left.
    lab.kubectl(&["delete", "leases", "--all", "--namespace=nodemark"])
        .await;
    let master = lab.master(&["--fpga-webhook-listen=127.0.0.1:9443"]).await;
    let worker = Process::start(lab.worker_of(&master).arg("--plugins=fpga"));
    worker.until_logged("\"reported\"").await;
    lab.until_allocatable(FUNCTION, 1).await;
    let webhook =
        "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/nodemark-fpga";
    until("the API server is given the CA", async || {
        lab.get(webhook).await["webhooks"][0]["clientConfig"]["caBundle"].is_string()
    })
    .await;

    let pod = lab.pod("ready", json!({"fpga.intel.com/ready": 1})).await;
    let read = "echo /dev/dfl-*; echo >/dev/dfl-port.0; head -c 3 /dev/dfl-port.0 | wc -c";
    assert_eq!(pod.shell(read).await, "/dev/dfl-port.0\n3");
    pod.delete().await;

    set_mode(&lab, "=regiondevel").await;
    lab.until_capacity(FUNCTION, 0).await;
    lab.until_allocatable(REGION, 1).await;
    let pod = lab.pod("devel", json!({"fpga.intel.com/devel": 1})).await;
    assert_eq!(pod.shell(read).await, "/dev/dfl-fme.0 /dev/dfl-port.0\n3");
    pod.delete().await;

    // The hook is not installed in the lab, so the runtime's failure to run it is the proof that it
    // used the CDI spec.
    set_mode(&lab, "=region").await;
    let spec = lab
        .root
        .join("var/run/cdi/intel.cdi.k8s.io-fpga-dfl-fme.0.yaml");
    until("the spec is there", async || spec.exists()).await;
    lab.until_allocatable(REGION, 1).await;
    let limits = json!({"limits": {"fpga.intel.com/loaded": 1}});
    let container = json!({"name": "main", "image": "lab/busybox:1", "resources": limits});
    let spec = json!({"hostNetwork": true, "restartPolicy": "Never", "containers": [container]});
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "loaded"}, "spec": spec});
    lab.apply(&pod.to_string()).await;
    until("the runtime has tried the hook", async || {
        let pod = lab.get("/api/v1/namespaces/default/pods/loaded").await;
        let status = pod["status"].to_string();
        status.contains("/opt/intel/fpga-sw/intel-fpga-crihook")
    })
    .await;

    // A change in sysfs is found by the next scan.
    set_mode(&lab, "-").await;
    lab.until_allocatable(FUNCTION, 1).await;
    lab.write(&format!("{BOARD}/dfl-port.0/afu_id"), &"f".repeat(32));
    lab.until_capacity(FUNCTION, 0).await;
    (lab.kubectl(&["delete", "mutatingwebhookconfiguration/nodemark-fpga"])).await;
}
