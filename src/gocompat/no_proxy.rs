//! The variable `NO_PROXY`, as Go's `net/http` reads it.

use std::net::IpAddr;

use ipnet::IpNet;

/// Whether `host` is reached without the environment's proxy. A loopback host always is. An entry
/// of `no_proxy` that makes no sense matches nothing.
pub fn exempts(no_proxy: &str, host: &str, port: u16) -> bool {
    let host = host.to_ascii_lowercase();
    let ip = parse_ip(&host);
    let no_proxy = no_proxy.to_ascii_lowercase();
    host == "localhost"
        || ip.is_some_and(|ip| ip.is_loopback())
        || (no_proxy.split(',')).any(|entry| matches(entry.trim(), &host, ip, port))
}

fn matches(entry: &str, host: &str, ip: Option<IpAddr>, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    if let Ok(network) = entry.parse::<IpNet>() {
        return ip.is_some_and(|ip| network.contains(&ip));
    }
    // The colons of an IPv6 address without brackets do not start a port.
    let (name, only_port) = entry
        .rsplit_once(':')
        .filter(|(name, _)| name.ends_with(']') || !name.contains(':'))
        .unwrap_or((entry, ""));
    if name.is_empty() || !(only_port.is_empty() || only_port == port.to_string()) {
        return false;
    }
    if ip.is_some() {
        return ip == parse_ip(name);
    }
    // `example.com` is that name and all below it. `.example.com` and `*.example.com` are only
    // those below it.
    let below = name.strip_prefix("*.").or(name.strip_prefix('.'));
    host == name || host.ends_with(&format!(".{}", below.unwrap_or(name)))
}

fn parse_ip(text: &str) -> Option<IpAddr> {
    let ip = text.trim_matches(['[', ']']).parse::<IpAddr>();
    ip.ok().map(|ip| ip.to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_entry_exempts_its_hosts_and_no_others() {
        for (no_proxy, exempt, proxied) in [
            ("", "LocalHost", "localhost.example.com"),
            ("", "127.8.0.1", "10.0.0.1"),
            ("", "[::1]", "[fd00::1]"),
            ("example.com", "example.com", "badexample.com"),
            ("Example.COM", "api.EXAMPLE.com", "example.com.test"),
            (".example.com", "a.b.example.com", "example.com"),
            ("*.example.com", "api.example.com", "example.com"),
            ("a.test:6443,b.test:443", "a.test", "b.test"),
            (" a.test , ,:6443,*b.test,", "a.test", "b.test"),
            ("10.0.0.1", "10.0.0.1", "10.0.0.10"),
            ("10.0.0.1:6443,10.0.0.2:443", "10.0.0.1", "10.0.0.2"),
            ("10.1.2.3/8", "10.200.0.1", "11.0.0.1"),
            ("10.0.0.0/8", "[::ffff:10.0.0.1]", "10.example.com"),
            ("fd00::/8", "[fd12::1]", "[fe00::1]"),
            ("fd00::1", "[fd00:0::1]", "[fd00::2]"),
            ("[fd00::1]:6443,[fd00::2]:1", "[fd00::1]", "[fd00::2]"),
            ("https://b.test,10.*,0.1,a.test", "a.test", "10.0.0.1"),
        ] {
            assert!(exempts(no_proxy, exempt, 6443), "{no_proxy}: {exempt}");
            assert!(!exempts(no_proxy, proxied, 6443), "{no_proxy}: {proxied}");
        }
        assert!(exempts("a.test, *", "10.0.0.1", 443));
    }
}
