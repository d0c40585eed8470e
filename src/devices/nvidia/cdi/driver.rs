//! Finds the files of a driver, in the places where NVIDIA's container toolkit looks.

use std::{
    collections::{BTreeMap, BTreeSet},
    env::consts::ARCH,
    io::Read,
    path::PathBuf,
};

use crate::{
    devices::nvidia::facts::under,
    files::{
        read::{open_file, read_file},
        root::Root,
    },
};

pub const NVML_LIBRARY: &str = "libnvidia-ml.so.1";
/// Where Talos, Bottlerocket, Jetson and Arch Linux have the driver. Other systems keep 32-bit
/// libraries in the last.
const UNUSUAL_FOLDERS: [&str; 4] = [
    "/usr/local/glibc/usr/lib",
    "/usr/lib/nvidia/tesla",
    "/usr/lib/aarch64-linux-gnu/nvidia",
    "/usr/lib",
];
const MAX_LOADER_CACHE_BYTES: usize = 16 << 20;
const PROGRAM_FOLDERS: [&str; 6] = [
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
];
const PROGRAMS: [&str; 7] = [
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
];
const SOCKETS: [&str; 2] = ["nvidia-persistenced/socket", "nvidia-fabricmanager/socket"];
/// Libraries that do not carry the driver's version.
const OTHER_LIBRARIES: [&str; 4] = [
    "libnvidia-nvvm70",
    "libnvidia-egl-gbm",
    "libnvidia-egl-wayland",
    "libnvidia-egl-wayland2",
];
const CONFIG_FOLDERS: [&str; 3] = ["/etc", "/usr/local/share", "/usr/share"];
const CONFIGS: [&str; 8] = [
    "glvnd/egl_vendor.d/10_nvidia.json",
    "egl/egl_external_platform.d/09_nvidia_wayland2.json",
    "egl/egl_external_platform.d/10_nvidia_wayland.json",
    "egl/egl_external_platform.d/15_nvidia_gbm.json",
    "nvidia/nvoptix.bin",
    "X11/xorg.conf.d/10-nvidia.conf",
    "X11/xorg.conf.d/nvidia-drm-outputclass.conf",
    "OpenCL/vendors/nvidia.icd",
];

/// The files of one driver. Their paths are relative to the driver's root.
#[derive(Debug)]
pub struct DriverFiles {
    pub version: String,
    pub libraries: Vec<DriverLibrary>,
    /// By the path that a container has them at, as are the sockets.
    pub files: BTreeMap<String, String>,
    pub sockets: BTreeMap<String, String>,
}

#[derive(Debug)]
pub struct DriverLibrary {
    /// It is empty for `/`.
    pub folder: String,
    /// As in `libcuda.so.550.54.15`.
    pub name: String,
    /// The links to it in its folder, among them the name that programs ask for.
    pub aliases: BTreeSet<String>,
}

/// `libcuda`, of `libcuda.so.1`.
pub fn stem(name: &str) -> &str {
    name.split_once(".so").map_or(name, |(stem, _)| stem)
}

impl DriverFiles {
    /// Whether `root` has CUDA's or NVML's library, of any version.
    pub fn is_in(root: &Root) -> bool {
        let has_it = |folder: &String| root.names(folder).iter().any(|name| is_core(name));
        usual_folders().iter().any(has_it) || other_folders(root).iter().any(has_it)
    }

    /// `None` unless `root` has CUDA's or NVML's library of this version.
    pub fn find(root: &Root, host: &Root, version: &str) -> Option<Self> {
        let libraries = libraries(root, &usual_folders(), version)
            .or_else(|| libraries(root, &other_folders(root), version))?;

        let entry = |path: String| Some((path.clone(), root.resolve(&path)?));
        let first = |folders: &[&str], name: &str| {
            (folders.iter()).find_map(|folder| entry(format!("{folder}/{name}")))
        };
        let mut files = BTreeMap::new();
        files.extend(
            PROGRAMS
                .iter()
                .filter_map(|name| first(&PROGRAM_FOLDERS, name)),
        );
        files.extend(firmware(root, host, version).into_iter().filter_map(entry));
        for folder in CONFIG_FOLDERS {
            files.extend(CONFIGS.iter().filter_map(|name| first(&[folder], name)));
        }
        for name in [
            "vulkan/icd.d/nvidia_icd.json",
            &format!("vulkan/icd.d/nvidia_icd.{ARCH}.json"),
            "vulkan/icd.d/nvidia_layers.json",
            "vulkan/implicit_layer.d/nvidia_layers.json",
        ] {
            // GKE keeps these at the top of the driver's root.
            let found = first(&CONFIG_FOLDERS, name).or_else(|| first(&[""], name));
            files.extend(found.map(|(_, file)| (format!("/etc/{name}"), file)));
        }
        let xorg = xorg_folders(&libraries);
        for name in [
            "nvidia_drv.so",
            &format!("libglxserver_nvidia.so.{version}"),
        ] {
            files.extend(xorg.iter().find_map(|folder| first(&[folder], name)));
        }
        let sockets = SOCKETS
            .iter()
            .filter_map(|name| first(&["/run", "/var/run"], name));
        Some(Self {
            version: version.into(),
            libraries,
            files,
            sockets: sockets.collect(),
        })
    }
}

/// The path at which this process finds NVML's library in `root`. Debian reaches it by absolute
/// links, which must not lead out of the root.
pub fn find_nvml(root: &Root) -> Option<PathBuf> {
    let find = |folders: Vec<String>| {
        let mut files = folders.iter().map(|it| format!("{it}/{NVML_LIBRARY}"));
        files.find(|file| root.has(file))
    };
    let file = find(usual_folders()).or_else(|| find(other_folders(root)))?;
    Some(root.locate(&file))
}

/// The path at which this process finds one of the driver's programs in `root`.
pub fn find_program(root: &Root, name: &str) -> Option<PathBuf> {
    let mut files = PROGRAM_FOLDERS
        .iter()
        .map(|folder| format!("{folder}/{name}"));
    Some(root.locate(&files.find(|file| root.has(file))?))
}

fn usual_folders() -> Vec<String> {
    let mut folders = vec!["/".into()];
    for top in ["/usr/lib", "/lib"] {
        let debian = format!("{top}/{ARCH}-linux-gnu");
        folders.extend([
            format!("{top}64"),
            format!("{debian}/nvidia/current"),
            debian,
        ]);
    }
    folders
}

/// Where the loader's cache has the driver, and those of [`UNUSUAL_FOLDERS`] that have it. The
/// cache's paths are C strings, so no more of it is parsed.
fn other_folders(root: &Root) -> Vec<String> {
    let cache = read_file(&root.locate("/etc/ld.so.cache"), MAX_LOADER_CACHE_BYTES);
    let cache = cache.unwrap_or_default();
    let is_64_bit = |library: &String| {
        let mut start = [0; 5];
        let read =
            open_file(&root.locate(library)).and_then(|mut file| file.read_exact(&mut start));
        read.is_ok() && start == *b"\x7fELF\x02"
    };
    let strings = cache.split(|&byte| byte == 0).flat_map(str::from_utf8);
    strings
        .filter(|path| path.ends_with("/libcuda.so.1") || path.ends_with("/libnvidia-ml.so.1"))
        .map(str::to_owned)
        .chain(UNUSUAL_FOLDERS.map(|folder| format!("{folder}/{NVML_LIBRARY}")))
        .filter_map(|path| root.resolve(&path).filter(is_64_bit))
        .filter_map(|library| Some(library.rsplit_once('/')?.0.to_owned()))
        .collect()
}

fn libraries(root: &Root, folders: &[String], version: &str) -> Option<Vec<DriverLibrary>> {
    let suffix = format!(".so.{version}");
    let is_wanted = |name: &str| name.ends_with(&suffix) || OTHER_LIBRARIES.contains(&stem(name));
    let folders = (folders.iter()).flat_map(|folder| [folder.clone(), under(folder, "/vdpau")]);
    let folders: BTreeSet<_> = folders.filter_map(|folder| root.resolve(&folder)).collect();

    // Each library's path, and the names that lead to it.
    let mut found = BTreeMap::<String, BTreeSet<String>>::new();
    for folder in folders {
        let names = root.names(&folder);
        let stems: BTreeSet<_> = names
            .iter()
            .filter(|name| is_wanted(name))
            .map(|name| stem(name))
            .collect();
        for name in names.iter().filter(|name| stems.contains(stem(name))) {
            if let Some(path) = root.resolve(&format!("{folder}/{name}")) {
                found.entry(path).or_default().insert(name.clone());
            }
        }
    }
    let library = |(path, mut aliases): (String, BTreeSet<String>)| {
        let (folder, name) = path.rsplit_once('/').filter(|(_, name)| is_wanted(name))?;
        aliases.remove(name);
        let (folder, name) = (folder.into(), name.into());
        Some(DriverLibrary {
            folder,
            name,
            aliases,
        })
    };
    let libraries: Vec<_> = found.into_iter().filter_map(library).collect();
    (libraries.iter().any(|it| is_core(&it.name))).then_some(libraries)
}

fn is_core(name: &str) -> bool {
    matches!(stem(name), "libcuda" | "libnvidia-ml")
}

/// Finds the GSP firmware, in the folders that the kernel searches.
fn firmware(root: &Root, host: &Root, version: &str) -> Vec<String> {
    let release = host.text("/proc/sys/kernel/osrelease");
    let folders = [
        host.text("/sys/module/firmware_class/parameters/path"),
        format!("/lib/firmware/updates/{release}"),
        "/lib/firmware/updates".into(),
        format!("/lib/firmware/{release}"),
        "/lib/firmware".into(),
    ];
    let is_gsp = |name: &String| name.starts_with("gsp") && name.strip_suffix(".bin").is_some();
    let mut files = Vec::new();
    for folder in folders.iter().filter(|folder| folder.starts_with('/')) {
        let folder = under(folder, &format!("/nvidia/{version}"));
        let names = root.names(&folder).into_iter().filter(is_gsp);
        files.extend(names.map(|name| format!("{folder}/{name}")));
    }
    files
}

fn xorg_folders(libraries: &[DriverLibrary]) -> Vec<String> {
    let own: BTreeSet<_> = libraries.iter().map(|library| &library.folder).collect();
    let mut folders: Vec<_> = own
        .iter()
        .map(|folder| format!("{folder}/nvidia/xorg"))
        .collect();
    let usual = [
        "/usr/lib/xorg",
        "/usr/lib64/xorg",
        "/usr/X11R6/lib",
        "/usr/X11R6/lib64",
    ];
    for top in own
        .iter()
        .map(|folder| format!("{folder}/xorg"))
        .chain(usual.map(Into::into))
    {
        let kinds = [
            "drivers",
            "extensions",
            "updates/drivers",
            "updates/extensions",
        ];
        folders.extend(kinds.map(|kind| format!("{top}/modules/{kind}")));
    }
    folders
}
