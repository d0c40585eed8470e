//! What can be told about a token without asking the API server.
//!
//! A TokenReview has the last word on every token that is accepted. The checks here only refuse
//! early, so that forged tokens cost the API server nothing and cannot hold up real ones.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};
use serde::{Deserialize, de::DeserializeOwned};

/// A JSON Web Token, not yet verified.
pub struct Jwt<'a> {
    header: Header,
    pub claims: Claims,
    signed: &'a str,
    signature: Vec<u8>,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
}

#[derive(Deserialize)]
pub struct Claims {
    #[serde(default)]
    pub sub: String,
    /// One audience, or a list.
    #[serde(default)]
    aud: serde_json::Value,
    /// Seconds since 1970.
    pub exp: Option<i64>,
    #[serde(default, rename = "kubernetes.io")]
    bindings: Bindings,
}

#[derive(Default, Deserialize)]
struct Bindings {
    node: Option<Binding>,
}

#[derive(Deserialize)]
struct Binding {
    name: String,
}

impl Claims {
    pub fn is_for(&self, audience: &str) -> bool {
        let listed = self.aud.as_array().into_iter().flatten();
        listed.chain([&self.aud]).any(|it| it == audience)
    }

    pub fn node(&self) -> Option<&str> {
        self.bindings.node.as_ref().map(|node| node.name.as_str())
    }
}

impl<'a> Jwt<'a> {
    pub fn parse(token: &'a str) -> Option<Self> {
        fn json<T: DeserializeOwned>(part: &str) -> Option<T> {
            serde_json::from_slice(&decode(part)?).ok()
        }
        let (signed, signature) = token.rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;
        Some(Self {
            header: json(header)?,
            claims: json(claims)?,
            signed,
            signature: decode(signature)?,
        })
    }
}

/// The keys that sign ServiceAccount tokens, as `/openid/v1/jwks` gives them.
#[derive(Debug, Default, Deserialize)]
pub struct Keys {
    keys: Vec<Key>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Key {
    kid: String,
    n: String,
    e: String,
    x: String,
    y: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signature {
    Good,
    Forged,
    /// The key is not one of these, or is of a kind that cannot be checked here.
    Unchecked,
}

impl Keys {
    pub fn verify(&self, jwt: &Jwt<'_>) -> Signature {
        let key = self
            .keys
            .iter()
            .find(|key| Some(&key.kid) == jwt.header.kid.as_ref());
        match key.and_then(|key| key.verify(jwt)) {
            Some(true) => Signature::Good,
            Some(false) => Signature::Forged,
            None => Signature::Unchecked,
        }
    }

    /// Whether real tokens can be expected to come out [`Signature::Good`].
    pub fn are_usable(&self) -> bool {
        !self.keys.is_empty() && self.keys.iter().all(|key| key.algorithm().is_some())
    }
}

impl Key {
    /// Kubernetes can also sign with P-521 and with shorter RSA keys, which `ring` does not verify.
    fn algorithm(&self) -> Option<&'static str> {
        match (decode(&self.n)?.len(), decode(&self.x)?.len()) {
            (256..=1024, _) => Some("RS256"),
            (_, 32) => Some("ES256"),
            (_, 48) => Some("ES384"),
            _ => None,
        }
    }

    fn verify(&self, jwt: &Jwt<'_>) -> Option<bool> {
        let (message, signature) = (jwt.signed.as_bytes(), &jwt.signature);
        let curve = match self.algorithm()? {
            algorithm if algorithm != jwt.header.alg => return Some(false),
            "ES256" => &signature::ECDSA_P256_SHA256_FIXED,
            "ES384" => &signature::ECDSA_P384_SHA384_FIXED,
            _ => {
                let key = RsaPublicKeyComponents {
                    n: decode(&self.n)?,
                    e: decode(&self.e)?,
                };
                return Some(
                    key.verify(&signature::RSA_PKCS1_2048_8192_SHA256, message, signature)
                        .is_ok(),
                );
            }
        };
        let uncompressed_point = [vec![4], decode(&self.x)?, decode(&self.y)?].concat();
        Some(
            UnparsedPublicKey::new(curve, uncompressed_point)
                .verify(message, signature)
                .is_ok(),
        )
    }
}

fn decode(text: &str) -> Option<Vec<u8>> {
    URL_SAFE_NO_PAD.decode(text).ok()
}

#[cfg(test)]
mod tests {
    use ring::{
        rand::SystemRandom,
        signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
    };

    use super::*;

    /// RSA keys are covered by the tests against the API server.
    #[test]
    fn tokens_signed_with_an_elliptic_curve_are_told_from_forgeries() {
        let (algorithm, random) = (&ECDSA_P256_SHA256_FIXED_SIGNING, SystemRandom::new());
        let document = EcdsaKeyPair::generate_pkcs8(algorithm, &random).unwrap();
        let pair = EcdsaKeyPair::from_pkcs8(algorithm, document.as_ref(), &random).unwrap();
        let encode = |bytes: &[u8]| URL_SAFE_NO_PAD.encode(bytes);
        let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
        let keys = Keys {
            keys: vec![Key {
                kid: "k".into(),
                x: encode(x),
                y: encode(y),
                ..Key::default()
            }],
        };

        let body = |header: &str, claims: &str| {
            format!(
                "{}.{}",
                encode(header.as_bytes()),
                encode(claims.as_bytes())
            )
        };
        let signed = body(r#"{"alg":"ES256","kid":"k"}"#, r#"{"sub":"a"}"#);
        let signature = encode(pair.sign(&random, signed.as_bytes()).unwrap().as_ref());
        let verify = |body: &str| keys.verify(&Jwt::parse(&format!("{body}.{signature}")).unwrap());
        assert_eq!(verify(&signed), Signature::Good);
        assert_eq!(
            verify(&body(r#"{"alg":"ES256","kid":"k"}"#, r#"{"sub":"b"}"#)),
            Signature::Forged
        );
        assert_eq!(
            verify(&body(r#"{"alg":"none","kid":"k"}"#, r#"{"sub":"a"}"#)),
            Signature::Forged
        );
        assert_eq!(
            verify(&body(r#"{"alg":"ES256","kid":"other"}"#, "{}")),
            Signature::Unchecked
        );
    }
}
