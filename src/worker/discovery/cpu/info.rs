//! `cpu.info`: the model's name, and how many cores and threads are online.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind, Read},
    path::Path,
};

use super::sysfs;
use crate::{features::Attributes, files::read::open_file};

/// The first processor's entry is within this.
const CPUINFO_BYTES: u64 = 4096;

pub fn read(root: &Path) -> io::Result<Attributes> {
    let (mut cores, mut threads) = (BTreeSet::new(), 0);
    for cpu in sysfs::numbered(&root.join(sysfs::BUS_CPU), "cpu")? {
        // The threads of a core all have the same list, and an offline CPU has none.
        if let Some(siblings) = sysfs::text(&cpu.join("topology/thread_siblings_list"))? {
            cores.insert(siblings);
            threads += 1;
        }
    }
    let counts = [("core_count", cores.len()), ("thread_count", threads)]
        .into_iter()
        .filter(|_| threads > 0);
    let name = model_name(root)?.map(|name| ("model_name".into(), name));
    Ok(counts
        .map(|(name, count)| (name.into(), count.to_string()))
        .chain(name)
        .collect())
}

/// arm64 has none.
fn model_name(root: &Path) -> io::Result<Option<String>> {
    let Some(file) = sysfs::none_if(ErrorKind::NotFound, open_file(&root.join("proc/cpuinfo")))?
    else {
        return Ok(None);
    };
    let mut bytes = Vec::new();
    file.take(CPUINFO_BYTES).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    Ok(fields
        .find(|(name, _)| name.trim() == "model name")
        .map(|(_, value)| value.trim().into()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn cores_are_counted_once_and_offline_cpus_not_at_all() {
        let root = tempfile::tempdir().unwrap();
        for (cpu, siblings) in [Some("0,2"), Some("1"), Some("0,2"), None]
            .into_iter()
            .enumerate()
        {
            let folder = root
                .path()
                .join(sysfs::BUS_CPU)
                .join(format!("cpu{cpu}/topology"));
            fs::create_dir_all(&folder).unwrap();
            siblings.inspect(|it| fs::write(folder.join("thread_siblings_list"), it).unwrap());
        }
        let values = || read(root.path()).unwrap().into_values().collect::<Vec<_>>();
        assert_eq!(values(), ["2", "3"]);
        fs::create_dir(root.path().join("proc")).unwrap();
        fs::write(
            root.path().join("proc/cpuinfo"),
            "model\t: 1\nmodel name\t: AMD EPYC 7B13\n",
        )
        .unwrap();
        assert_eq!(values(), ["2", "AMD EPYC 7B13", "3"]);
    }
}
