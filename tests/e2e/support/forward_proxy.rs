//! Real HTTP and SOCKS proxies on loopback, which ask for a password.

use std::{fs, process::Stdio};

use tempfile::TempDir;
use tokio::{
    net::TcpStream,
    process::{Child, Command},
};

use super::{ROOT, process::whole_lines, run, until};

const PORT: &str = "3128";

/// It is killed when dropped.
pub struct ForwardProxy {
    /// Its URL, with the login.
    pub url: String,
    pub address: String,
    /// What its log says before the `HOST:PORT` of each tunnel.
    tunnel_marker: &'static str,
    folder: TempDir,
    _child: Child,
}

impl ForwardProxy {
    /// Every proxy's password starts with this.
    pub const PASSWORD: &str = "hunter2";

    /// Starts tinyproxy.
    pub async fn http() -> Self {
        let (folder, host, password) = (TempDir::new().unwrap(), own_host(), Self::PASSWORD);
        let config = format!("Listen {host}\nPort {PORT}\nBasicAuth me {password}\n");
        fs::write(folder.path().join("config"), config).unwrap();
        let url = format!("http://me:{password}@{host}:{PORT}");
        Self::start(
            &["tinyproxy", "-d", "-c", "config"],
            url,
            "): CONNECT ",
            folder,
        )
        .await
    }

    /// Starts microsocks, with a password that must be escaped in a URL.
    pub async fn socks() -> Self {
        let (host, password) = (own_host(), format!("{}@/:", Self::PASSWORD));
        let command = [
            "microsocks",
            "-i",
            &host,
            "-p",
            PORT,
            "-u",
            "me",
            "-P",
            &password,
        ];
        let url = format!("socks5://me:{}%40%2F%3A@{host}:{PORT}", Self::PASSWORD);
        Self::start(&command, url, "connected to ", TempDir::new().unwrap()).await
    }

    async fn start(
        command: &[&str],
        url: String,
        tunnel_marker: &'static str,
        folder: TempDir,
    ) -> Self {
        let tools = run(Command::new(format!("{ROOT}/scripts/tools")).arg("--proxies")).await;
        let path = format!("{}:{}", tools.ok().trim(), std::env::var("PATH").unwrap());
        let log = fs::File::create(folder.path().join("log")).unwrap();
        let child = Command::new(command[0])
            .args(&command[1..])
            .env("PATH", path)
            .current_dir(&folder)
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .kill_on_drop(true)
            .spawn();
        let proxy = Self {
            _child: child.unwrap(),
            address: url.rsplit('@').next().unwrap().into(),
            url,
            tunnel_marker,
            folder,
        };
        let listens = async || TcpStream::connect(&proxy.address).await.is_ok();
        until("the proxy listens", listens).await;
        proxy
    }

    /// The `HOST:PORT` of each tunnel that the proxy has been asked for.
    pub fn tunnels(&self) -> Vec<String> {
        let log = whole_lines(&self.folder.path().join("log"));
        let rests = (log.lines()).filter_map(|line| Some(line.split_once(self.tunnel_marker)?.1));
        rests
            .map(|rest| rest.split(' ').next().unwrap().into())
            .collect()
    }
}

/// Neither program can pick a free port, so each gets a loopback address of its own.
fn own_host() -> String {
    std::net::Ipv4Addr::from(fastrand::u32(0x7f01_0000..0x7fff_0000)).to_string()
}
