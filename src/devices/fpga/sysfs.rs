//! Reads the FPGAs from the sysfs of either driver: Intel's own (OPAE), or the kernel's (DFL).

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::{
    api::fpga::Mode,
    files::dir::{Dir, ReadError, optional},
};

/// The ports of one PCI function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Board {
    /// The management engine, which virtual functions share with their physical one.
    pub fme: String,
    pub interface_id: String,
    pub numa_node: Option<u32>,
    pub ports: Vec<Port>,
    /// How many scans in a row have failed to read the board since these values were read.
    pub failed_scans: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: String,
    /// Read only in mode `af`. In the others, pods reprogram the port, and it is busy meanwhile.
    pub afu_id: Option<String>,
}

/// The names that one driver uses in sysfs. In a name, `*` stands for a number.
struct SysfsLayout {
    /// In `/sys/class`, and in the folder of a PCI function.
    class: &'static str,
    board: &'static str,
    port: &'static str,
    fme: &'static str,
    /// From the FME to the interface's ID.
    interface_folders: &'static [&'static str],
    interface_file: &'static str,
}

const LAYOUTS: [SysfsLayout; 2] = [
    SysfsLayout {
        class: "fpga",
        board: "intel-fpga-dev.*",
        port: "intel-fpga-port.*",
        fme: "intel-fpga-fme.*",
        interface_folders: &["pr"],
        interface_file: "interface_id",
    },
    SysfsLayout {
        class: "fpga_region",
        board: "region*",
        port: "dfl-port.*",
        fme: "dfl-fme.*",
        interface_folders: &["dfl-fme-region.*", "fpga_region", "region*"],
        interface_file: "compat_id",
    },
];

pub type BoardResult = Result<Board, ReadError>;

/// Each folder that has ports, or may have. With neither driver loaded, there are none.
pub fn scan(host_root: &Path, mode: Mode) -> Result<Vec<(PathBuf, BoardResult)>, ReadError> {
    let mut found = Vec::new();
    for layout in &LAYOUTS {
        let class = format!("sys/class/{}", layout.class);
        let Some(class) = optional(Dir::root(host_root).enter(&class))? else {
            continue;
        };
        for name in matching(&class, layout.board)? {
            let board = layout.board(&class, &name, mode).transpose();
            found.extend(board.map(|board| (class.show(&name), board)));
        }
    }
    Ok(found)
}

impl SysfsLayout {
    fn board(&self, class: &Dir, name: &str, mode: Mode) -> Result<Option<Board>, ReadError> {
        let Some(board) = optional(class.enter(name))? else {
            return Ok(None);
        };
        let mut ports = Vec::new();
        for name in matching(&board, self.port)? {
            let afu_id = (mode == Mode::Af).then(|| id(&board, &format!("{name}/afu_id")));
            let afu_id = afu_id.transpose()?;
            ports.push(Port { name, afu_id });
        }
        if ports.is_empty() {
            return Ok(None);
        }
        let physical = match optional(board.enter("device/physfn"))? {
            Some(function) => first(&function.enter(self.class)?, self.board)?.1,
            None => board.clone(),
        };
        let (fme, mut folder) = first(&physical, self.fme)?;
        for step in self.interface_folders {
            folder = first(&folder, step)?.1;
        }
        let numa_node = optional(board.text("device/numa_node"))?;
        Ok(Some(Board {
            fme,
            interface_id: id(&folder, self.interface_file)?,
            // It is -1 on a machine with one node.
            numa_node: numa_node.and_then(|node| node.parse().ok()),
            ports,
            failed_scans: 0,
        }))
    }
}

/// The entries of `folder` that match `pattern`, sorted by name.
fn matching(folder: &Dir, pattern: &str) -> Result<Vec<String>, ReadError> {
    let mut names = folder.names()?;
    names.retain(|name| match pattern.strip_suffix('*') {
        Some(stem) => (name.strip_prefix(stem))
            .is_some_and(|rest| !rest.is_empty() && rest.bytes().all(|it| it.is_ascii_digit())),
        None => name == pattern,
    });
    Ok(names)
}

fn first<'a>(folder: &Dir<'a>, pattern: &str) -> Result<(String, Dir<'a>), ReadError> {
    let name = matching(folder, pattern)?.into_iter().next();
    let name = name.ok_or_else(|| ReadError::new(folder.show(pattern), io::ErrorKind::NotFound))?;
    let entered = folder.enter(&name)?;
    Ok((name, entered))
}

fn id(folder: &Dir, file: &str) -> Result<String, ReadError> {
    let text = folder.text(file)?;
    let is_hex = text
        .bytes()
        .all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
    if is_hex && (8..=40).contains(&text.len()) && text.len().is_multiple_of(2) {
        return Ok(text);
    }
    let cause = io::Error::other("it holds no ID in hex");
    Err(ReadError::new(folder.show(file), cause))
}
