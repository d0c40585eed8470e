//! Has the container runtime call Intel's hook, which programs a region before its container starts.

use std::path::Path;

use serde_json::json;

use crate::{
    devices::cdi::{self, WriteError},
    files::root::Root,
};

const KIND: &str = "intel.cdi.k8s.io/fpga";
const PROGRAM: &str = "/opt/intel/fpga-sw/intel-fpga-crihook";

/// The CDI name of a region.
pub fn device(fme: &str) -> String {
    format!("{KIND}={fme}")
}

/// It blocks. No spec is ever removed, since a container needs it for each restart.
pub fn write_spec(host_root: &Path, fme: &str) -> Result<(), String> {
    let edits = json!({"hooks": [{"hookName": "createRuntime", "path": PROGRAM}]});
    let devices = json!([{"name": fme, "containerEdits": edits}]);
    let spec = json!({"cdiVersion": "0.5.0", "kind": KIND, "devices": devices});
    // The same name as Intel's plugin uses. A second file for the same device would make a runtime
    // refuse it.
    let name = format!("{}-{fme}.yaml", KIND.replace('/', "-"));
    let content = || Ok(format!("{spec:#}\n").into_bytes());
    cdi::write_file(&Root(host_root.into()), &name, content).map_err(
        |WriteError { file, cause }| {
            format!("cannot write the CDI spec {}: {cause}", file.display())
        },
    )
}
