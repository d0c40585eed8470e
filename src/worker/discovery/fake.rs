//! Made-up features for trying out rules and clusters. It runs only when it is named.

use super::source::{FeatureSource, SetReader};
use crate::features::FeatureSet;

pub const SOURCE: FeatureSource = FeatureSource {
    name: "fake",
    sets: &[
        SetReader::new("fake.flag", |context| {
            let flags = &context.config.sources.fake.flag_features;
            Ok(FeatureSet::of_flags(flags.iter().cloned().collect()).into())
        }),
        SetReader::new("fake.attribute", |context| {
            let attributes = context.config.sources.fake.attributes();
            Ok(FeatureSet::of_attributes(attributes).into())
        }),
        SetReader::new("fake.instance", |context| {
            let instances = &context.config.sources.fake.instance_features;
            Ok(FeatureSet::of_instances(instances.clone()).into())
        }),
    ],
    labels: |_, config| config.sources.fake.labels(),
};
