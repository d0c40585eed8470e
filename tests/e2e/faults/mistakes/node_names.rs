//! Another machine registers under a Node's name, while the first one's worker goes on running.

use std::rc::Rc;

use rustix::process::Signal;
use tokio::process::Command;

use crate::{
    faults::{node::PreparedHost, retry, world::World},
    support::{Host, run},
};

/// What the old machine's worker logs when the master refuses it.
const REFUSAL: &str = "another machine has taken this name";

impl World {
    pub async fn reuse_node_name(&self, number: usize) {
        let node = &self.nodes[number];
        let _guard = node.busy.lock().await;
        self.note(&format!("another machine takes the name {}", node.name));
        // The old machine changes twice more. All its generations are lower than the new one's,
        // which is how the checker tells whose report a Node shows.
        let (old, last) = (node.host(), node.generation.get());
        let first = last + 3;
        let files = copy_hardware(&old.files, first).await;
        let new = PreparedHost::new(files, &self.fleet, number, first);

        self.api.delete_node(&node.name).await;
        self.api.create_node(&new.node_object()).await;
        old.set_generation(last + 1);
        let is_refused = async || (old.worker.logged(REFUSAL) > 0).then_some(());
        retry("the old machine's worker is refused", is_refused).await;

        node.host.replace(Rc::new(new.start(&self.fleet)));
        node.generation.set(first);
        self.until_shows(number, first).await;
        old.set_generation(last + 2);
        self.until_shows(number, self.change(number)).await;
        old.worker.assert_running();
        old.worker.end(Signal::KILL).await;
    }
}

/// A machine with the same hardware and token as `old`, and none of its worker's saved state.
async fn copy_hardware(old: &Host, generation: u32) -> Host {
    let root = (old.root).with_file_name(format!("{}-from-{generation}", old.name));
    std::fs::create_dir(&root).unwrap();
    let folders = ["etc", "proc", "sys"].map(|folder| old.root.join(folder));
    let mut copy = Command::new("cp");
    run(copy.arg("-r").args(folders).arg(&root)).await.ok();
    Host {
        name: old.name.clone(),
        token_file: old.token_file.clone(),
        root,
    }
}
