# The wording of the prompts. `surg prompts --data NAME` prints a copy to edit, with that
# dataset's classes; use it with --set prompts.file=FILE.
name: The {name}
location: The {name} on the {side} {level}

# A class takes a description, or both a `name` to use in its prompts and a `description`.
classes:
  # Robotic instruments
  bipolar forceps: Two slim metal jaws with windows, set in a pale insulated hinge on a dark shaft
  prograsp forceps: Two long blunt jaws with a slot and fine teeth, on a bare steel wrist with linkages
  large needle driver: Two short thick tapered jaws of solid steel, on a wrist with visible pulleys
  vessel sealer: Two broad flat straight jaws with a blade channel, on a bulky grey wrist
  grasping retractor: Two very long thin looped jaws with rounded ends, for holding tissue aside
  monopolar curved scissors: Two short curved blades that emerge from a smooth grey rubber sleeve
  ultrasound probe: A pale rounded block without jaws, on a soft cable, pressed flat against tissue
  suction instrument: A straight hollow tube with an open blunt end and small side holes
  clip applier: Two curved grooved jaws that hold a small clip between their ends
  other:
    name: other instrument
    description: A probe or an uncommon tool that has none of the usual robotic jaws
  # Laparoscopic instruments
  grasper: Two serrated steel jaws on a straight dark shaft, pinching and pulling tissue
  hook: A thin bent wire tip that emerges from a white insulated collar on a dark shaft
  l-hook electrocautery:
    name: electrocautery hook
    description: A thin wire bent at a right angle, emerging from a white insulated collar
  clipper: A thick shaft that ends in two short fixed prongs with a metal clip between them
  bipolar: Two flat electrode jaws with blue insulation at their base, on a slim shaft
  scissors: Two pointed shiny blades that cross at a pivot on the end of a straight shaft
  irrigator: A plain straight tube with a blunt open end and no jaws
  # Suturing
  suturing needle: A small shiny wire curved into a half circle, with a sharp point
  thread: A long fine flexible strand that loops across the tissue
  suction tool: A rigid hollow tube with a perforated blunt tip, held by the assistant
  needle holder: Two short stout jaws on a straight rigid shaft with no wrist
  clamps: Small loose clips with two parallel arms, left closed on the tissue
  catheter: A soft smooth rubber tube with a rounded tip and a side opening
  # Parts of a robotic instrument
  shaft: The long straight dark tube that carries an instrument in from the edge of the view
  wrist: The jointed metal part with pulleys between the shaft and the jaws of an instrument
  clasper: The pair of moving metal jaws at the very tip of an instrument
  # Anatomy in the public datasets
  kidney parenchyma: The bare smooth surface of the kidney, pink to dark red
  covered kidney: The rounded bulge of the kidney under a layer of fat and fascia
  small intestine: Soft glossy pink loops of bowel
  abdominal wall: The pale smooth lining that arches over the organs
  liver: A large smooth glossy organ, dark red to brown
  gastrointestinal tract: Soft pale pink folds of stomach or bowel
  fat: Soft lumpy yellow tissue
  connective tissue: Thin whitish strands and membranes between organs
  blood: Dark red liquid, pooled or smeared on tissue
  cystic duct: A short pale tube that leaves the neck of the gallbladder
  gallbladder: A smooth pear shaped sac, pale green or grey, under the liver
  hepatic vein: A wide bluish vessel at the surface of the liver
  liver ligament: A pale fatty band that hangs between the liver and the abdominal wall
  # TP-SIS prompts the background too
  background: Wet red and yellow tissue and organs, with no instrument in front of them
