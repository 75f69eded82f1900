//! `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, by the rules of client-go, which differ from curl's.

use std::net::IpAddr;

use http::Uri;

/// The URL of the proxy for `server`. `variable` reads the environment.
pub fn proxy_for(server: &Uri, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let either = |name: &str| {
        [name.to_owned(), name.to_ascii_lowercase()]
            .iter()
            .find_map(|name| variable(name).filter(|it| !it.is_empty()))
    };
    let is_secure: bool = server.scheme_str() == Some("https");
    let proxy: String = either(if is_secure { "HTTPS_PROXY" } else { "HTTP_PROXY" })?;
    let host: String = server.host()?.trim_matches(['[', ']']).to_ascii_lowercase();
    let port: u16 = server.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
    let is_local: bool =
        host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let exemptions: String = either("NO_PROXY").unwrap_or_default().to_ascii_lowercase();
    if is_local || exemptions.split(',').any(|entry| exempts(entry.trim(), &host, port)) {
        return None;
    }
    Some(if proxy.contains("://") { proxy } else { format!("http://{proxy}") })
}

fn exempts(entry: &str, host: &str, port: u16) -> bool {
    let address: Option<IpAddr> = host.parse().ok();
    if let Some((network, bits)) = entry.split_once('/') {
        return address
            .zip(network.parse().ok())
            .zip(bits.parse().ok())
            .is_some_and(|((ip, network), bits)| is_within(ip, network, bits));
    }
    // A bare IPv6 address has colons too.
    let (name, own_port): (&str, Option<&str>) = match entry.rsplit_once(':') {
        Some((name, port)) if entry.parse::<IpAddr>().is_err() => {
            (name.trim_matches(['[', ']']), Some(port))
        }
        _ => (entry, None),
    };
    let is_named: bool =
        match (name.parse::<IpAddr>(), name.strip_prefix("*.").or(name.strip_prefix('.'))) {
            (Ok(ip), _) => address == Some(ip),
            _ if address.is_some() || name.is_empty() => false,
            // With a leading dot it stands for the subdomains alone.
            (_, Some(domain)) => host.ends_with(&format!(".{domain}")),
            (_, None) => host == name || host.ends_with(&format!(".{name}")),
        };
    entry == "*" || is_named && own_port.is_none_or(|own| own == port.to_string())
}

fn is_within(address: IpAddr, network: IpAddr, bits: u32) -> bool {
    let (difference, width): (u128, u32) = match (address, network) {
        (IpAddr::V4(a), IpAddr::V4(b)) => ((a.to_bits() ^ b.to_bits()).into(), 32),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits(), 128),
        _ => return false,
    };
    width.checked_sub(bits).is_some_and(|free| difference.checked_shr(free).unwrap_or(0) == 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn follows_client_go() {
        for (server, exemptions, is_proxied) in [
            ("https://api.example.com", "", true),
            ("http://api.example.com", "", false),
            ("https://localhost:6443", "", false),
            ("https://127.0.0.9", "", false),
            ("https://[::1]:6443", "", false),
            ("https://api.example.com", "a.org, *", false),
            ("https://API.example.com", "Example.com", false),
            ("https://example.com", "example.com", false),
            ("https://example.com", ".example.com,*.example.com", true),
            ("https://api.example.com", "*.example.com", false),
            ("https://badexample.com", "example.com,,", true),
            ("https://example.com:6443", "example.com:443", true),
            ("https://example.com", "example.com:443", false),
            ("https://10.1.2.3", "10.0.0.0/8", false),
            ("https://11.1.2.3", "10.0.0.0/8,2.3,11.1.2.3/99", true),
            ("https://10.1.2.3:6443", "10.1.2.3:6443", false),
            ("https://[fd00::7]", "fd00::/8", false),
            ("https://[fd00::7]", "fd00::7", false),
            ("https://[fd00::7]", "[fd00::7]:1", true),
        ] {
            let variable = |name: &str| match name {
                "HTTPS_PROXY" => Some(String::new()),
                "https_proxy" => Some("proxy:3128".to_owned()),
                "NO_PROXY" => Some(exemptions.to_owned()),
                _ => None,
            };
            let chosen = proxy_for(&server.parse().unwrap(), variable);
            assert_eq!(
                chosen.as_deref(),
                is_proxied.then_some("http://proxy:3128"),
                "{server} with {exemptions}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_network_holds_the_addresses_that_begin_like_it(address: u32, flipped in 0_u32..32, bits in 0_u32..=32) {
            let [own, other] = [address, address ^ 1 << flipped].map(std::net::Ipv4Addr::from_bits);
            prop_assert_eq!(exempts(&format!("{own}/{bits}"), &other.to_string(), 1), 31 - flipped >= bits);
        }
    }
}
