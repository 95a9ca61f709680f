# The results of Choi and Park, "RoSIS: Robust Framework for Text-Promptable Surgical Instrument
# Segmentation Using Vision-Language Fusion". The numbers of the tables are ours, and vision-only
# models are left out. surg/search/paper_tables.py explains the fields.
recipe: rosis
objective: {metric: val/isi_iou}
benchmark: &endovis2018
  name: EndoVis2018
  sources: [endovis2018]
  classes: 7
  values: {data.fold: [null]}

tables:
  1:
    title: text-prompted models, with every class prompted
    columns: &by_class {Ch: challenge_iou, ISI: isi_iou, mc: mc_iou, "*": class_iou/*}
    rows:
      LAVT:
        set: {model.family: lavt}
        variant: lavt
        published: {
          Ch: 72.87, ISI: 32.58, mc: 25.97,
          Bipolar Forceps: 77.19, Prograsp Forceps: 10.96, Large Needle Driver: 8.79,
          Suction Instrument: 16.47, Clip Applier: 2.78,
          Monopolar Curved Scissors: 64.04, Ultrasound Probe: 1.55,
        }
      RefSegformer:
        set: {model.family: refsegformer}
        published: {
          Ch: 77.09, ISI: 68.67, mc: 36.70,
          Bipolar Forceps: 80.67, Prograsp Forceps: 20.88, Large Needle Driver: 25.06,
          Suction Instrument: 38.86, Clip Applier: 0.10,
          Monopolar Curved Scissors: 86.23, Ultrasound Probe: 5.13,
        }
      TP-SIS:
        set: {model.family: tpsis}
        variant: tpsis
        published: {
          Ch: 70.55, ISI: 55.37, mc: 29.93,
          Bipolar Forceps: 72.12, Prograsp Forceps: 12.33, Large Needle Driver: 15.66,
          Suction Instrument: 20.56, Clip Applier: 1.98,
          Monopolar Curved Scissors: 85.56, Ultrasound Probe: 1.30,
        }
      RoSIS:
        set: {model.family: rosis}
        published: {
          Ch: 77.66, ISI: 76.16, mc: 44.54,
          Bipolar Forceps: 84.11, Prograsp Forceps: 42.73, Large Needle Driver: 35.26,
          Suction Instrument: 46.36, Clip Applier: 0.00,
          Monopolar Curved Scissors: 88.10, Ultrasound Probe: 15.22,
        }

  2:
    title: the same, as the mean over four folds
    benchmark: {name: EndoVis2017, sources: [endovis2017], classes: 7}
    set: &unbalanced {train.balance: 0}  # the paper rebalances EndoVis2018 alone
    folds: [0, 1, 2, 3]
    columns: *by_class
    rows:  # the paper's ultrasound probe is the dataset's Other
      LAVT:
        set: {model.family: lavt}
        variant: lavt
        published: {
          Ch: 37.57, ISI: 11.10, mc: 10.90,
          Bipolar Forceps: 17.05, Prograsp Forceps: 12.97, Large Needle Driver: 14.25,
          Vessel Sealer: 11.91, Grasping Retractor: 2.23,
          Monopolar Curved Scissors: 7.98, Other: 9.90,
        }
      RefSegformer:
        set: {model.family: refsegformer}
        published: {
          Ch: 46.58, ISI: 32.81, mc: 27.87,
          Bipolar Forceps: 33.37, Prograsp Forceps: 0.30, Large Needle Driver: 52.69,
          Vessel Sealer: 38.50, Grasping Retractor: 0.03,
          Monopolar Curved Scissors: 37.05, Other: 33.14,
        }
      TP-SIS:
        set: {model.family: tpsis}
        variant: tpsis
        published: {
          Ch: 51.36, ISI: 46.64, mc: 31.24,
          Bipolar Forceps: 43.81, Prograsp Forceps: 27.70, Large Needle Driver: 46.42,
          Vessel Sealer: 41.25, Grasping Retractor: 3.98,
          Monopolar Curved Scissors: 46.83, Other: 8.70,
        }
      RoSIS:
        set: {model.family: rosis}
        published: {
          Ch: 63.07, ISI: 57.33, mc: 40.65,
          Bipolar Forceps: 67.34, Prograsp Forceps: 39.95, Large Needle Driver: 55.85,
          Vessel Sealer: 45.32, Grasping Retractor: 5.10,
          Monopolar Curved Scissors: 26.00, Other: 44.99,
        }

  3:
    title: on the dataset that --set evaluate.cross_data=NAME names (published, 2018 to 2017)
    benchmark:
      <<: *endovis2018
      values: {data.fold: [null], evaluate.cross_data: [endovis2017]}
    columns: &across
      Ch: cross/challenge_iou
      ISI: cross/isi_iou
      mc: cross/mc_iou
      Ch, shared classes: cross-shared/challenge_iou
      ISI, shared classes: cross-shared/isi_iou
      mc, shared classes: cross-shared/mc_iou
    rows:
      LAVT:
        set: {model.family: lavt}
        variant: lavt
        published: {Ch: 40.82, ISI: 14.35, mc: 13.26}
      TP-SIS:
        set: {model.family: tpsis}
        variant: tpsis
        published: {Ch: 34.23, ISI: 18.57, mc: 20.16}
      RoSIS:
        set: {model.family: rosis}
        published: {Ch: 42.45, ISI: 34.67, mc: 27.68}

  4:
    title: on the dataset that --set evaluate.cross_data=NAME names (published, 2017 to 2018)
    benchmark:
      name: EndoVis2017
      sources: [endovis2017]
      classes: 7
      values: {evaluate.cross_data: [endovis2018]}
    set: *unbalanced
    columns: *across
    rows:
      LAVT:
        set: {model.family: lavt}
        variant: lavt
        published: {Ch: 46.57, ISI: 15.67, mc: 14.91}
      TP-SIS:
        set: {model.family: tpsis}
        variant: tpsis
        published: {Ch: 37.81, ISI: 26.72, mc: 14.93}
      RoSIS:
        set: {model.family: rosis}
        published: {Ch: 58.31, ISI: 51.00, mc: 23.99}

  5:
    title: kinds of prompt, and the second pass
    columns: &isi_mc {ISI: isi_iou, mc: mc_iou}
    rows:
      name:
        set: {train.kinds: [name]}
        published: {ISI: 67.74, mc: 37.84}
      name, location:
        set: {train.kinds: [name, location], combine.refine: false}
        published: {ISI: 69.24, mc: 37.54}
      name, location, two passes:
        set: {train.kinds: [name, location], combine.refine: true}
        published: {ISI: 73.51, mc: 39.30}
      all three:
        set: {train.kinds: [name, description, location], combine.refine: false}
        published: {ISI: 71.37, mc: 40.61}
      all three, two passes:
        set: {train.kinds: [name, description, location], combine.refine: true}
        published: {ISI: 76.16, mc: 44.54}

  6:
    title: fusion
    columns: *isi_mc
    rows:
      VLTF for MMFB and SGB:
        set: {model.fusion: vltf, model.gate: false}
        published: {ISI: 68.58, mc: 33.48}
      PWAM for MMFB:
        set: {model.fusion: pwam}
        published: {ISI: 66.94, mc: 36.89}
      base:
        set: {model.tokens: none, model.existence: tokens}
        published: {ISI: 71.65, mc: 38.23}
      raw language:
        set: {model.tokens: none}
        published: {ISI: 74.36, mc: 41.87}
      raw language, spatial tokens:
        set: {model.tokens: spatial}
        published: {ISI: 66.76, mc: 27.35}
      raw language, language tokens:
        set: {model.tokens: language}
        published: {ISI: 76.16, mc: 44.54}
