# The 18-class benchmark of Zhao et al. 2025. The paper names only some of its classes, so
# membership and order are inferred from the four datasets.

# In id order, from 1. Sources' classes of the same name merge.
classes:
  - Bipolar Forceps
  - Prograsp Forceps
  - Large Needle Driver
  - Vessel Sealer
  - Grasping Retractor
  - Monopolar Curved Scissors
  - Other
  - Ultrasound Probe
  - Suction Instrument
  - Clip Applier
  - Grasper
  - L-hook Electrocautery
  - Suturing Needle
  - Thread
  - Suction Tool
  - Needle Holder
  - Clamps
  - Catheter

# The first is the default.
tasks: [13-1, 13-5, 9-3, 17-1]

# Each source may have:
#   rename:      its class -> one of the classes above
#   background:  its classes that become background
#   ignore:      its classes whose pixels are left out of loss and score
#   lacking:     what holds for the classes that it lacks: absent (predicting one is a false
#                positive) or unlabelled (left out of loss and score on its frames)
#   unlabelled:  the lacking classes that are unlabelled, where only some are
sources:
  endovis2017:
    lacking: absent
  endovis2018:
    lacking: absent
  cholecseg8k:
    lacking: absent
    background:
      - Abdominal Wall
      - Liver
      - Gastrointestinal Tract
      - Fat
      - Connective Tissue
      - Blood
      - Cystic Duct
      - Gallbladder
      - Hepatic Vein
      - Liver Ligament
  sar-rarp50:
    lacking: absent
    # Parts of robotic instruments whose type the dataset does not give.
    ignore: [Clasper, Wrist, Shaft]
