//! Labels on a Node that a real kubelet keeps writing to.

use crate::{
    e2e::{Host, Process, feature, until},
    support::Lab,
};

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn labels_reach_a_node_that_has_a_kubelet() {
    let lab = Lab::acquire().await;
    let master = lab.master(&[]).await;
    let _worker = Process::start(&mut lab.worker_of(&master));
    for value in ["first", "second"] {
        let file = format!("{}/test", Host::FEATURES_DIR);
        lab.write(&file, &format!("step={value}\n"));
        until(&format!("the label is {value}"), async || {
            lab.node().await["metadata"]["labels"][feature("step")] == value
        })
        .await;
    }
}
