//! Checks a token locally, without asking the API server.
//!
//! No token is accepted without a TokenReview. The checks here only refuse early, so that forged
//! tokens cost the API server nothing and cannot delay real ones.

use data_encoding::BASE64URL_NOPAD;
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};
use serde::{Deserialize, de::DeserializeOwned};

/// A JSON Web Token, not yet verified.
pub struct Jwt<'a> {
    header: JwtHeader,
    pub claims: Claims,
    /// The encoded header and claims, which is what the signature covers.
    signed: &'a str,
    signature: Vec<u8>,
}

#[derive(Deserialize)]
struct JwtHeader {
    alg: String,
    kid: Option<String>,
}

/// The claims of a ServiceAccount token that are used here.
#[derive(Deserialize)]
pub struct Claims {
    #[serde(default)]
    pub sub: String,
    /// One audience, or a list.
    #[serde(default)]
    aud: serde_json::Value,
    /// When the token expires, in Unix seconds.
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

    /// Returns the name of the node that the token is bound to.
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

    /// The ID of the key that the token claims to be signed with; empty if it names none.
    pub fn key_id(&self) -> &str {
        self.header.kid.as_deref().unwrap_or_default()
    }
}

/// The keys that sign ServiceAccount tokens, as `/openid/v1/jwks` gives them.
#[derive(Debug, Default, Deserialize)]
pub struct JwkSet {
    keys: Vec<Jwk>,
}

/// A JSON Web Key. An RSA key has `n` and `e`, and an elliptic curve key has `x` and `y`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Jwk {
    kid: String,
    n: String,
    e: String,
    x: String,
    y: String,
}

/// The result of checking a token's signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignatureCheck {
    Good,
    Forged,
    /// The token's key is not in the set, or is of a kind that cannot be checked here.
    Unchecked,
}

impl JwkSet {
    pub fn verify(&self, jwt: &Jwt<'_>) -> SignatureCheck {
        let key = self
            .keys
            .iter()
            .find(|key| Some(&key.kid) == jwt.header.kid.as_ref());
        match key.and_then(|key| key.verify(jwt)) {
            Some(true) => SignatureCheck::Good,
            Some(false) => SignatureCheck::Forged,
            None => SignatureCheck::Unchecked,
        }
    }

    /// Returns whether the set can verify every real token: it has keys, and all are supported.
    pub fn are_usable(&self) -> bool {
        !self.keys.is_empty() && self.keys.iter().all(|key| key.algorithm().is_some())
    }
}

#[derive(Clone, Copy)]
enum Algorithm {
    Rs256,
    Es256,
    Es384,
}

impl Algorithm {
    /// Returns the name that a token's header has in `alg`.
    fn name(self) -> &'static str {
        match self {
            Self::Rs256 => "RS256",
            Self::Es256 => "ES256",
            Self::Es384 => "ES384",
        }
    }
}

impl Jwk {
    /// Returns `None` for a key that `ring` cannot verify. Kubernetes can also sign with P-521 and
    /// with RSA keys shorter than 2,048 bits.
    fn algorithm(&self) -> Option<Algorithm> {
        match (decode(&self.n)?.len(), decode(&self.x)?.len()) {
            (256..=1024, _) => Some(Algorithm::Rs256),
            (_, 32) => Some(Algorithm::Es256),
            (_, 48) => Some(Algorithm::Es384),
            _ => None,
        }
    }

    /// Returns whether this key signed `jwt`, or `None` if the key is unsupported.
    fn verify(&self, jwt: &Jwt<'_>) -> Option<bool> {
        let (message, signature) = (jwt.signed.as_bytes(), &jwt.signature);
        let curve = match self.algorithm()? {
            algorithm if algorithm.name() != jwt.header.alg => return Some(false),
            Algorithm::Es256 => &signature::ECDSA_P256_SHA256_FIXED,
            Algorithm::Es384 => &signature::ECDSA_P384_SHA384_FIXED,
            Algorithm::Rs256 => {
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
    BASE64URL_NOPAD.decode(text.as_bytes()).ok()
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
    fn elliptic_curve_signatures_are_verified_and_forgeries_are_detected() {
        let (algorithm, random) = (&ECDSA_P256_SHA256_FIXED_SIGNING, SystemRandom::new());
        let document = EcdsaKeyPair::generate_pkcs8(algorithm, &random).unwrap();
        let pair = EcdsaKeyPair::from_pkcs8(algorithm, document.as_ref(), &random).unwrap();
        let encode = |bytes: &[u8]| BASE64URL_NOPAD.encode(bytes);
        let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
        let keys = JwkSet {
            keys: vec![Jwk {
                kid: "k".into(),
                x: encode(x),
                y: encode(y),
                ..Jwk::default()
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
        assert_eq!(verify(&signed), SignatureCheck::Good);
        assert_eq!(
            verify(&body(r#"{"alg":"ES256","kid":"k"}"#, r#"{"sub":"b"}"#)),
            SignatureCheck::Forged
        );
        assert_eq!(
            verify(&body(r#"{"alg":"none","kid":"k"}"#, r#"{"sub":"a"}"#)),
            SignatureCheck::Forged
        );
        assert_eq!(
            verify(&body(r#"{"alg":"ES256","kid":"other"}"#, "{}")),
            SignatureCheck::Unchecked
        );
    }
}
